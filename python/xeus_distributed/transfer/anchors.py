"""Lets a later cell of a group point at an object that an earlier cell sent.

An optimizer that is first used in the second cell must hold the parameters of the model that came with the first.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

from .pickler import Pickler
from .survey import has_identity

NAME = "<anchors>"
"""The parcel's last value: the objects in it that may be pointed at, by position."""
Key = tuple[int, int]
"""The cell's serial number, and that position."""

_held: dict[Key, weakref.ref[Any]] = {}


class Collected:
    """Stands for the list of those objects, which is complete only once everything before it is pickled."""


class AnchoringPickler(Pickler):
    def anchor_to(self, known: Mapping[int, Key], collected: list[Any]) -> AnchoringPickler:
        self._known, self._collected = known, collected
        return self

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Collected:
            return list, (tuple(self._collected),)
        if id(value) in self._known:
            return _recall, (self._known[id(value)],)
        # The parcel's own wrappers are still being pickled when the list is.
        if has_identity(value) and not type(value).__module__.startswith("xeus_distributed."):
            self._collected.append(value)
        return super().reducer_override(value)


def hold(serial: int, objects: list[Any]) -> None:
    """Weakly, so that `del model` in a rank still frees it."""
    _held.update(
        ((serial, position), weakref.ref(value)) for position, value in enumerate(objects) if has_identity(value)
    )


def take_lost() -> list[Key]:
    lost = [key for key, reference in _held.items() if reference() is None]
    for key in lost:
        del _held[key]
    return lost


def _recall(key: Key) -> Any:
    value = _held[key]() if key in _held else None
    if value is None:
        raise LookupError(
            "it shares an object with an earlier value, and this rank has dropped that; run the cell again"
        )
    return value
