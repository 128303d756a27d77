"""The order of a few names or numbers. Lines that run again give another one if they take it from a set.

Only the order is kept, since the texts may be secrets, or paths with the time in them.
"""

from __future__ import annotations

import gc
import itertools
import numbers
import pathlib
from collections.abc import Iterable, Iterator, MappingView
from types import GeneratorType
from typing import Any

from ...common.kinds import has_class_named
from .kinds import MANY

_DEEPEST = 6


def _label_of(item: Any, may_have_parts: bool = True) -> str | None:
    if issubclass(type(item), str | numbers.Real | pathlib.PurePath):
        return str(item)
    if may_have_parts and type(item) in (tuple, list, dict):
        parts = itertools.islice(item.values() if type(item) is dict else item, _DEEPEST)
        return "\0".join(_label_of(part, may_have_parts=False) or "" for part in parts) or None
    return None


def _order_of(items: Iterable[Any]) -> int | None:
    """None unless all are names or numbers."""
    labels = list(map(_label_of, itertools.islice(items, MANY)))
    if len(labels) < 2 or None in labels:
        return None
    return hash(tuple(sorted(range(len(labels)), key=lambda place: labels[place] or "")))


def of_container(value: Any) -> int | None:
    """Of a sequence, or of the names that a dict gives numbers to, as one of classes does."""
    if type(value) in (list, tuple):
        return _order_of(value)
    for pairs in (value.items(), map(reversed, value.items())) if type(value) is dict else ():
        names = {number: name for number, name in pairs if type(number) is int}
        if names.keys() == set(range(len(value))):
            return _order_of(map(names.get, range(len(value))))
    return None


def _only_passes_items_on(items: Any) -> bool:
    """A generator function may use its arguments in any way, unless it is a bar's."""
    if type(items) is GeneratorType:
        return items.gi_code.co_qualname.endswith(("<genexpr>", "tqdm.__iter__"))
    if type(items) is tuple:
        # That is how `zip` and `product` hold their sources.
        return len(items) < _DEEPEST
    return type(items).__module__ in ("builtins", "itertools") and issubclass(type(items), Iterator | MappingView)


def _collections_behind(items: Any, depth: int = 0) -> Iterator[Any]:
    """Looks through `enumerate`, `zip`, a bar and the like, without taking an item."""
    if issubclass(type(items), list | tuple | set | frozenset | dict):
        yield items
    if has_class_named(items, "tqdm"):
        yield from _collections_behind(vars(items).get("iterable"), depth + 1)
    elif depth < _DEEPEST and _only_passes_items_on(items):
        for part in gc.get_referents(items):
            if type(items) is not tuple or type(part) is tuple or issubclass(type(part), Iterator):
                yield from _collections_behind(part, depth + 1)


def of_sources(sources: Iterable[Any]) -> tuple[list[int], bool]:
    """The orders of what some loops go over, and whether every process has another."""
    found = [collection for items in sources for collection in _collections_behind(items)]
    sets = (part for part in found if issubclass(type(part), set | frozenset) and len(part) > 1)
    is_loose = any(not issubclass(type(next(iter(part))), numbers.Number) for part in sets)
    return [order for order in map(_order_of, found) if order is not None], is_loose
