"""The lists, dicts and sets inside a long container of plain data, which other variables may share with it."""

from __future__ import annotations

import copy
import functools
import gc
import itertools
from typing import Any

from . import bulk

CLASSES = frozenset({dict, list, set})


def inside(container: Any) -> list[Any]:
    """Equal containers give theirs in the same order."""
    found: list[Any] = []
    level = [container]
    while level := gc.get_referents(*level):
        found += itertools.compress(level, map(CLASSES.__contains__, map(type, level)))
    return found


class Rows:
    """Those of one container at one moment. It keeps them alive, so that no other object gets their addresses."""

    def __init__(self, container: Any, digest: bulk.Digest) -> None:
        self.all, self.digest = inside(container), digest
        self._container = copy.copy(container) if self.all else None

    @functools.cached_property
    def places(self) -> dict[int, int]:
        """By id."""
        return dict(zip(map(id, self.all), itertools.count()))

    def have_changed(self) -> bool:
        return bulk.digest_if_long_and_plain(self._container) != self.digest
