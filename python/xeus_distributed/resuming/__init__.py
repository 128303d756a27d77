"""`resume=on` and `stop_after=`: follows a cell's loops, in the notebook or in a rank."""
