"""`split=on`: the notebook runs a cell itself, and helpers compute a share of each large call of a module."""
