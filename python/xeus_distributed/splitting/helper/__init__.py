"""What runs only in a helper."""
