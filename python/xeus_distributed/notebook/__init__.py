"""The IPython side of `%%distributed`, the same under every kernel."""
