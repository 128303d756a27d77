"""A model's Python state at one moment, which is pickled again only when some of it has changed."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence
from types import FunctionType, ModuleType
from typing import Any

from torch.utils.hooks import RemovableHandle

from ... import _core
from ...common import notices
from ...common.installed import is_users_module
from ..errors import Unshared, describe
from .pickling import ModelPickler
from .watch import ABSENT, Watch, dictionary_of

_MOST_VALUES = 4


class OwnProperty(property):
    """A property that we put in a library's class for a while. It is no patch that helpers have to follow."""


class PatchWatch:
    """Notices the names that the cell assigns in imported modules and classes, which a helper has imported itself."""

    def __init__(self) -> None:
        self._owners: dict[int, Any] = {}
        self._watch = _core.ShallowWatch([])
        self.places: list[tuple[Any, str]] = []

    def follow(self, owners: Iterable[Any]) -> None:
        # `RemovableHandle` counts all hooks ever made, ours too, so it always changes.
        owners = (owner for owner in owners if owner is not RemovableHandle)
        if new := {id(dictionary_of(owner)): owner for owner in owners if id(dictionary_of(owner)) not in self._owners}:
            self.look()
            self._owners |= new
            self._watch = _core.ShallowWatch([dictionary_of(owner) for owner in self._owners.values()])

    def look(self) -> None:
        changes = self._watch.changed()
        for now, parts in changes:
            before, owner = dict(zip(parts[::2], parts[1::2], strict=True)), self._owners[id(now)]
            # A package gains names whenever one of its parts is imported.
            for name in {*before, *now} if isinstance(owner, type) else before:
                value = now.get(name, ABSENT)
                if (owner, name) not in self.places and _is_patch(name, before.get(name, ABSENT), value):
                    self.places.append((owner, name))
        if changes:
            self._watch = _core.ShallowWatch([dictionary_of(owner) for owner in self._owners.values()])


def _is_patch(name: str, before: Any, value: Any) -> bool:
    """False for what libraries do to themselves and each other, as torch's compiler does to `Module.__init__`."""
    if value is before or OwnProperty in (type(before), type(value)):
        return False
    if type(value) is FunctionType:
        return is_users_module(value.__globals__.get("__name__")) or value.__closure__ is None
    return not name.startswith("_") and not isinstance(value, ModuleType)


class Snapshot:
    """A module's pickle, its tensors, and a watch that tells when the pickle is out of date.

    It keeps alive all that the module holds, but not the module, so that deleting a model still frees it.
    """

    def __init__(self, module: Any, code: Sequence[Any], patched: Sequence[tuple[Any, str]], follows_all: bool) -> None:
        pickler = ModelPickler(follows_all)
        try:
            # The pickler's notices are advice for cells that run in ranks, so they are discarded.
            with notices.discarded():
                self.layout = pickler.pack(module, code, patched)
        except Unshared:
            raise
        except Exception as error:
            raise Unshared(f"it cannot be sent ({describe(error)})") from None
        self.tensors, self.namespaces = pickler.tensors, list(pickler.namespaces.values())
        self.code, self._kind, self._patches = list(code), type(module), len(patched)
        self.has_users_code = pickler.has_users_code
        self.digest = _core.hash_bytes(self.layout.data)
        pickler.objects.pop(id(module), None)
        self.watch = Watch(pickler.objects.values(), pickler.variables)
        # The pickler refers to itself, and would keep the module until the next collection.
        pickler.clear_memo()
        pickler.objects.clear()
        pickler.tensors, pickler.variables = [], []

    def is_current(self, module: Any, code: Sequence[Any], patched: Sequence[tuple[Any, str]]) -> bool:
        return (
            type(module) is self._kind
            and len(patched) == self._patches
            and list(map(id, code)) == list(map(id, self.code))
            and not self.watch.has_changed()
        )


class Variants:
    """Tells the numbers that are settings from those that change all the time, such as a step or a temperature."""

    def __init__(self) -> None:
        self._first: dict[Any, Sequence[Any]] = {}
        self._values: dict[Any, set[Any]] = collections.defaultdict(set)

    def key_for(self, shape: Any, numbers: Sequence[int | float]) -> tuple[Any, ...]:
        """Equal for calls that one check can stand for.

        Of a number that has had many values, only the sign and the magnitude count.
        """
        first = self._first.setdefault(shape, numbers)
        key: list[Any] = [shape]
        if first == numbers:
            return tuple(key)
        for place, (number, at_first) in enumerate(zip(numbers, first, strict=True)):
            if number != at_first:
                values = self._values[shape, place]
                if len(values) < _MOST_VALUES - 1:
                    values.add(number)
                magnitude = (number > 0, number < 0, number.bit_length() // 2 if isinstance(number, int) else 0)
                key.append((place, number if number in values else magnitude))
        return tuple(key)
