"""Messages and tensors between the notebook and one helper."""
