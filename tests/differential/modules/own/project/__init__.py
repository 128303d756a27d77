"""A user's own package, for the cases of module state."""
