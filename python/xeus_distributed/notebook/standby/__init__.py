"""Ranks that start ahead of their cell."""
