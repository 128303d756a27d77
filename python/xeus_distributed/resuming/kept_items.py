"""Notices turns that change an item in place which the iterator may give again. A replay would give it unchanged."""

from __future__ import annotations

import gc
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping
from types import GeneratorType, ModuleType
from typing import Any

from ..common.installed import is_installed_file
from ..common.kinds import instance_of
from ..transfer.fingerprints import exact
from .state import bulk, slots
from .state.kinds import MANY, is_users_class

_MOST_OBJECTS = 10_000
_MOST_PARTS = 100


class KeptItems:
    """Reads an item before and after its turn, and looks for the changed parts in the iterator."""

    def __init__(self, source: Any, saved: Container[int]) -> None:
        """`saved` has the ids of the objects whose changes a point holds."""
        self._source, self._saved = source, saved
        self._given: list[tuple[Any, Any]] = []
        self._changed: list[Any] = []
        self.keepers = self._find_keepers()
        """The user's own iterators behind the source, and any `itertools.cycle`."""
        self._has_fetched = False

    def has_doubt(self) -> bool:
        """Between two turns. Any iterator holds its last item, so only the next fetch tells whether it keeps that."""
        self._changed = [part for part, digest in self._given if _digest_of(part) != digest]
        self._given = []
        return bool(self._changed)

    def _find_keepers(self) -> list[Any]:
        return list(filter(_may_give_again, self._behind([self._source])))

    def has_kept_a_changed_one(self, item: Any, is_followed: bool) -> bool:
        """After a fetch."""
        changed, self._changed = set(map(_memory_of, self._changed)), []
        if not self._has_fetched:
            # A bar or a loader makes its iterators in the first fetch.
            self.keepers, self._has_fetched = self._find_keepers(), True
        if self.keepers and is_followed:
            parts = itertools.islice(_parts_of(item), _MOST_PARTS)
            self._given = [(part, _digest_of(part)) for part in parts if _memory_of(part) not in self._saved]
        return bool(changed) and not changed.isdisjoint(map(_memory_of, self._behind(self.keepers)))

    def _behind(self, starts: Iterable[Any]) -> list[Any]:
        found = list(starts)
        known = set(map(id, found))
        for holder in found:
            for part in gc.get_referents(holder)[:MANY] if len(found) < _MOST_OBJECTS else ():
                is_code = callable(part) or type(part) is ModuleType or (type(part) is dict and "__builtins__" in part)
                if not (is_code or id(part) in known or (id(part) in self._saved and not _may_give_again(part))):
                    known.add(id(part))
                    found.append(part)
        return found


def _may_give_again(value: Any) -> bool:
    if type(value) is GeneratorType:
        return not is_installed_file(value.gi_code.co_filename)
    return type(value) is itertools.cycle or (hasattr(type(value), "__next__") and is_users_class(type(value)))


def _is_tensor(value: Any) -> bool:
    return instance_of(value, "torch", "Tensor") and slots.has_own_memory(value)


def _items_of(value: Any) -> Iterable[Any]:
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return itertools.islice(items, _MOST_PARTS)


def _parts_of(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list) or _is_tensor(value) or bulk.is_array(value):
        yield value
    for item in _items_of(value):
        yield from _parts_of(item)


def _digest_of(value: Any) -> Any:
    """Moving a batch to a GPU is no change."""
    if _is_tensor(value) or bulk.is_array(value):
        numbers = value.detach().cpu() if _is_tensor(value) else value
        return exact.ExactReader(keeps_code_inside=True).digest_of(numbers).contents
    return repr(value) if type(value) in (int, float, str) else list(map(_digest_of, _items_of(value)))


def _memory_of(value: Any) -> int:
    """The id of what holds the value's contents, which its views share."""
    while bulk.is_array(value) and value.base is not None:
        value = value.base
    return id(value.untyped_storage() if _is_tensor(value) else value)
