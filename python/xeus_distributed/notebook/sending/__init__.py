"""Chooses what a cell takes along: names, changes to modules, library state and set-ups."""
