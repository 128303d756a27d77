"""What a rank shows in the notebook, and asks of the notebook."""
