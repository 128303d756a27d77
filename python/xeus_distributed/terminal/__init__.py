"""The commands of `xeus-distributed`."""
