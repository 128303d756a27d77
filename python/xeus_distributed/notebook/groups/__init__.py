"""`group=`: ranks that stay between cells."""
