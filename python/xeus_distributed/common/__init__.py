"""Small parts that the notebook, its ranks and the terminal share."""
