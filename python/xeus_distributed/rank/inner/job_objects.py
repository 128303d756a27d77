"""Finds the objects that a job holds, without running any of their code."""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from ...common.installed import is_users_module
from ...transfer.references import SCALARS

# Data is what comes in long containers, and a search through all of it would hold the job up.
_ITEMS_OF_A_CONTAINER = 1000
_MOST_OBJECTS = 300_000


class JobObjects:
    """The objects that a bounded search reaches from the job's variables, by type and with where each was found."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        """Each key of `roots` names its variable as a message would, in backquotes."""
        self.roots = roots
        self._root_of: dict[int, str] = {}
        self._by_type: dict[type, list[Any]] = collections.defaultdict(list)
        pending = collections.deque(roots.items())
        while pending and len(self._root_of) < _MOST_OBJECTS:
            root, value = pending.popleft()
            if id(value) not in self._root_of and type(value) not in SCALARS:
                self._root_of[id(value)] = root
                self._by_type[type(value)].append(value)
                pending.extend((root, part) for part in _parts_of(value) if type(part) not in SCALARS)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._root_of

    def of_class(self, package: str, name: str) -> list[Any]:
        """The job's instances of a class or its subclasses. The name of the class's module starts with `package`."""
        return [
            value
            for kind, values in self._by_type.items()
            if any(cls.__name__ == name and str(cls.__module__).startswith(package) for cls in kind.__mro__)
            for value in values
        ]

    def named(self, name: str, is_wanted: Callable[[Any], bool]) -> Any:
        """A variable, an attribute or an entry of that name, or None."""
        variables = (value for root, value in self.roots.items() if root.split("`")[1].rpartition(".")[2] == name)
        candidates = itertools.chain(variables, self._attributes(name))
        return next((candidate for candidate in candidates if candidate in self and is_wanted(candidate)), None)

    def where(self, value: Any) -> str:
        root = self._root_of[id(value)]
        if self.roots[root] is value:
            return root
        attributes = (name for name, attribute in _attributes_of(self.roots[root]).items() if attribute is value)
        _, variable, rest = root.split("`", 2)
        return next((f"`{variable}.{name}`{rest}" for name in attributes), f"the {type(value).__name__} inside {root}")

    def _attributes(self, name: str) -> Iterator[Any]:
        for values in self._by_type.values():
            yield from (found[name] for found in map(_attributes_of, values) if name in found)


def _attributes_of(value: Any) -> Mapping[str, Any]:
    if type(value) in (dict, collections.OrderedDict):
        return value
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(value, "__dict__") if not issubclass(type(value), ModuleType) else {}
    return {}


def _parts_of(value: Any) -> Iterable[Any]:
    """The objects that a value refers to. Libraries' own globals are left out, since they lead to everything."""
    kind = type(value)
    if kind is dict:
        return () if "__spec__" in value else list(itertools.islice(value.values(), _ITEMS_OF_A_CONTAINER))
    if kind in (list, tuple, set):
        return list(itertools.islice(value, _ITEMS_OF_A_CONTAINER))
    if kind is FunctionType:
        return value.__closure__, value.__defaults__, value.__kwdefaults__
    if issubclass(kind, type):
        module = str(value.__module__)
        is_users = is_users_module(module)
        return [*vars(value).values(), *value.__bases__] if is_users else ()
    if issubclass(kind, ModuleType | FrameType | CodeType):
        return ()
    return gc.get_referents(value)[:_ITEMS_OF_A_CONTAINER]
