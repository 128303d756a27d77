"""Reads a cell's option line and body before anything starts."""
