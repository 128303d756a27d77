"""What a rank does before any of the user's code."""
