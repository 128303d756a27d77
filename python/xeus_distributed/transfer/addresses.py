"""Sends a collection of `id()`s, such as the parameters that get weight decay, as the ids of the receiver's copies."""

from __future__ import annotations

import gc
import itertools
from typing import Any

_kept_alive: list[Any] = []
"""The objects behind rebuilt ids, kept so that no other object gets one of those addresses."""


class Addresses:
    def __init__(self, collection: Any, objects: dict[int, Any]) -> None:
        self._arguments = type(collection), [objects.get(one, one) for one in collection]
        self._values = list(collection.values()) if type(collection) is dict else None

    def __reduce__(self) -> Any:
        return _rebuild, (*self._arguments, self._values)


def find_in(value: Any) -> Addresses | None:
    if type(value) not in (set, frozenset, dict, list, tuple) or not value:
        return None
    if not all(type(one) is int and one > 1 << 32 and one % 16 == 0 for one in itertools.islice(value, 8)):
        return None
    wanted = {one for one in value if type(one) is int}
    objects = {id(one): one for one in gc.get_objects() if id(one) in wanted}
    return Addresses(value, objects) if objects else None


def _rebuild(kind: Any, objects: list[Any], values: list[Any] | None) -> Any:
    _kept_alive.append(objects)
    addresses = [one if type(one) is int else id(one) for one in objects]
    return kind(addresses if values is None else zip(addresses, values, strict=True))
