"""How a rank's values are pickled for the notebook, where that differs from one parcel to another."""

from __future__ import annotations

from typing import Any


class WayBack:
    """The settings for one parcel from a rank to the notebook: what stays behind, and what goes in its place."""

    def __init__(self, *, carries_classes: bool = False, outlives_notebook: bool = False) -> None:
        self.carries_classes = carries_classes or outlives_notebook
        """Whether the notebook's own classes go whole, so that a later kernel can rebuild their instances."""
        self.outlives_notebook = outlives_notebook
        """Whether the globals that the notebook's own code reads go too."""
        self.drops_gradients = False
        self.absent_weights: dict[int, int] = {}
        """By a frozen parameter's id: the digest that goes in its place."""
        self.leaves_out_parts = False
        """Whether a part that cannot be pickled arrives as None, unless it is a model, an optimizer or a tensor."""
        self.referred: dict[int | str, int] = {}
        """By a large value's id, or by a text: the number of the reference that goes in its place."""
        self.has_lost_gpu = False
        """Whether the GPU has failed, so that no value with a part there can go."""
        self.lent: dict[int, int] = {}
        """By a storage's id: the key under which the notebook has the same storage."""
        self.homes: dict[int, int] = {}
        """By a storage's id: the notebook's GPU that it goes to."""
        self.left_out: dict[int, set[str]] = {}
        """By a module's id: its attributes that belong to the rank's process, and arrive as None."""
        self.shard_keys: dict[int, Any] = {}
        """By a sharded tensor's id: the key under which every rank has its part."""
