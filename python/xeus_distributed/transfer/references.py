"""What a value refers to, and weak references that also work for lists and dictionaries."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

Reference = Callable[[], Any]

SCALARS = frozenset({bool, int, float, complex, str, bytes, type(None)})
_MOST_CONTAINERS = 1000
_WITH_PLAIN_ITEMS = ("builtins", "collections", "__main__", "xeus_distributed.changes.edits")


class _Held:
    """Keeps its value until `release_abandoned` finds that nothing else does."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self) -> Any:
        return self.value


_held: weakref.WeakValueDictionary[int, _Held] = weakref.WeakValueDictionary()


def to(value: Any) -> Reference:
    """A weak reference to the value, or a `_Held` if its type allows none."""
    if type(value).__weakrefoffset__:
        return weakref.ref(value)
    return _held.setdefault(id(value), _Held(value))


def release(value: Any) -> None:
    """Lets go of the containers in a value that is about to be deleted, so that its memory is freed at once."""
    if not _held:
        return
    for container in containers_in(value):
        if (held := _held.pop(id(container), None)) is not None:
            held.value = None


def release_abandoned() -> None:
    if not _held:
        return
    # This list has no other owner, so its reference count is that of an abandoned value.
    baseline = _Held([])
    for address, held in list(_held.items()):
        if sys.getrefcount(held.value) <= sys.getrefcount(baseline.value):
            held.value = None
            del _held[address]


def reachable(value: Any, is_followed: Callable[[Any], bool], about_at_most: int = sys.maxsize) -> dict[int, Any]:
    """The objects that a value holds, by id. Following the garbage collector's references runs none of its code."""
    seen: dict[int, Any] = {}
    level = [value]
    while level and len(seen) < about_at_most:
        fresh = {id(part): part for part in level[:about_at_most] if id(part) not in seen and is_followed(part)}
        seen |= fresh
        level = gc.get_referents(*fresh.values())
    return seen


def containers_in(value: Any) -> Iterator[Any]:
    """The first thousand changeable objects without weak references, through containers and the user's own objects."""
    pending, seen = [value], {id(value)}
    for current in pending:
        kind = type(current)
        if kind in SCALARS:
            continue
        parts: Any = ()
        if issubclass(kind, dict | list | tuple) and kind.__module__ in _WITH_PLAIN_ITEMS:
            parts = dict.values(current) if issubclass(kind, dict) else current
        elif (
            kind.__module__ in ("__main__", "types", "argparse") and kind.__dictoffset__ and not issubclass(kind, type)
        ):
            parts = [part for name, part in vars(current).items() if not str(name).startswith("_")]
        # A set allows weak references, but like a list it is never shown to a reducer.
        if kind is set or (not kind.__weakrefoffset__ and _can_change(kind)):
            yield current
        if len(parts) + len(pending) <= _MOST_CONTAINERS:
            fresh = {id(part): part for part in parts if type(part) not in SCALARS and id(part) not in seen}
            pending += fresh.values()
            seen.update(fresh)


def _can_change(kind: type) -> bool:
    is_generator = kind.__module__.startswith("numpy.random")
    has_slots = kind.__module__ == "__main__" and not issubclass(kind, tuple)
    return (
        kind in (list, dict, bytearray)
        or is_generator
        or has_slots
        or kind.__name__ in ("defaultdict", "SimpleNamespace")
    )
