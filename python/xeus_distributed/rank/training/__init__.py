"""What a rank knows of its training: its steps, and what they change."""
