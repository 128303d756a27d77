"""Tensors that went to the ranks, so that those which have not changed need not come back."""
