"""Sends a collection of `id()`s, such as the parameters that get weight decay, as the ids of the receiver's copies."""

from __future__ import annotations

import gc
import itertools
from typing import Any

_kept_alive: list[Any] = []
"""The objects behind rebuilt ids, kept so that no other object gets one of those addresses."""


class Addresses:
    """Pickles a collection of ids as the objects behind them, and arrives as the ids of those objects' copies."""

    def __init__(self, collection: Any, objects: dict[int, Any]) -> None:
        self._arguments = type(collection), [objects.get(address, address) for address in collection]
        self._values = list(collection.values()) if type(collection) is dict else None

    def __reduce__(self) -> Any:
        return _rebuild, (*self._arguments, self._values)


def find_in(value: Any) -> Addresses | None:
    """What to send in place of the value, if it is a collection of living objects' ids."""
    if type(value) not in (set, frozenset, dict, list, tuple) or not value:
        return None
    if not all(type(item) is int and item > 1 << 32 and item % 16 == 0 for item in itertools.islice(value, 8)):
        return None
    wanted = {item for item in value if type(item) is int}
    objects = {id(tracked): tracked for tracked in gc.get_objects() if id(tracked) in wanted}
    return Addresses(value, objects) if objects else None


def _rebuild(kind: Any, objects: list[Any], values: list[Any] | None) -> Any:
    _kept_alive.append(objects)
    addresses = [item if type(item) is int else id(item) for item in objects]
    return kind(addresses if values is None else zip(addresses, values, strict=True))
