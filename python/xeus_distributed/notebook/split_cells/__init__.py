"""A cell with `split=`: it runs in the notebook, and its ranks are helpers."""
