"""Keeps a rank's imports from setting an environment variable again that the notebook has changed after them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

_given: dict[str, str] = {}


def note_as_given(values: Mapping[bytes, bytes]) -> None:
    """For a template's variables before its imports, and for those that only its forks get."""
    _given.update({os.fsdecode(name): os.fsdecode(value) for name, value in values.items()})


def as_given(names: Iterable[str]) -> dict[str, str | None]:
    """The values before the cell's imports. For a rank's first cell, those include the template's."""
    found = {name: (_given or os.environ).get(name) for name in names}
    _given.clear()
    return found
