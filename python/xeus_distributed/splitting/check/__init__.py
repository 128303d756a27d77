"""The experiments by which a helper finds out whether a call can be shared."""
