"""`xeus_distributed.map`."""
