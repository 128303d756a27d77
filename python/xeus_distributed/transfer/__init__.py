"""Moves names between processes: which ones, and how they are pickled."""
