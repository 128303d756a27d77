"""Names for values that were no globals, which must not take a global's place."""

from __future__ import annotations

import itertools
from collections.abc import Container

RECOVERED = "recovered_"


def free_name(name: str, taken: Container[str]) -> str:
    """The name, or else the name with a number after it."""
    numbered = (f"{name}_{number}" for number in itertools.count(2))
    return next(candidate for candidate in itertools.chain([name], numbered) if candidate not in taken)
