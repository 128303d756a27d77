"""State inside libraries: read in the notebook, and set again in each rank when that library is imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Entry(NamedTuple):
    """One piece of a library's state. A rank sets it by calling `apply(*arguments)`."""

    module: str
    """The module whose import in a rank applies the entry."""
    apply: Callable[..., None]
    arguments: tuple[Any, ...]
    version: object = None
    """What tells a group that the entry has changed, if the arguments do not."""
    is_early: bool = False
    """Whether the entry has to hold while the names arrive."""
    is_optional: bool = False
    """Whether the entry may stay behind without a notice."""
