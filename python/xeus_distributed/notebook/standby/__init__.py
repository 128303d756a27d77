"""What templates import ahead of a cell, and the guess of which cell comes next."""
