"""State inside libraries: read in the notebook, and set again in each rank when that library is imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Entry(NamedTuple):
    module: str
    """It is applied once a rank has imported this."""
    apply: Callable[..., None]
    arguments: tuple[Any, ...]
    version: object = None
    """What tells a group that it has changed, if the arguments do not."""
    is_early: bool = False
    """Whether it has to hold while the names arrive."""
    is_optional: bool = False
    """Whether it may stay behind without a notice."""
