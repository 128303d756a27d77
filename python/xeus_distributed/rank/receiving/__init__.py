"""Gives a rank the notebook's names, changes to modules, library state and set-ups."""
