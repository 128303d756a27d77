"""Finds the earlier work that a cell with `resume=on` goes on with."""
