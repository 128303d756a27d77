"""A cell's classes, taken apart so that their bodies arrive whole and in order, which cloudpickle does not do."""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable
from typing import Any

from . import rebuild

# pickle caches `__slotnames__` on the class, which would make an unchanged class look changed.
_MADE_BY_PYTHON = ("__dict__", "__weakref__", "__slotnames__")


def skeleton_of(cls: type, make: Callable[..., type], arguments: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """How to make the class empty. With a library's metaclass, cloudpickle's `make` and `arguments` are kept."""
    if rebuild.library_metaclass(type(cls)) not in (type, abc.ABCMeta):
        return make, arguments
    own = vars(cls)
    hooked = (base for base in cls.__mro__[1:-1] if "__init_subclass__" in vars(base))
    # Attributes start as None, which keeps their order. A library's `__init_subclass__` would take that for a value.
    has_placeholders = all(base.__module__ == "__main__" for base in hooked)
    slots = _slots_of(cls)
    namespace = {
        name: own[name] if name in ("__module__", "__slots__", "__orig_bases__") else None
        for name in own
        if name in ("__module__", "__slots__", "__orig_bases__")
        or (has_placeholders and name not in slots and (name == "__init__" or not name.startswith("_")))
    }
    return rebuild.make_skeleton, (type(cls), cls.__name__, cls.__bases__, namespace)


def contents_of(cls: type, theirs: dict[str, Any]) -> dict[str, Any]:
    """The attributes to send. `theirs` is cloudpickle's choice, which lacks every attribute that equals a base's."""
    if issubclass(cls, enum.Enum):
        return {name: value for name, value in theirs.items() if name not in _MADE_BY_PYTHON}
    slots = _slots_of(cls)
    return {
        name: theirs.get(name, value)
        for name, value in vars(cls).items()
        if name not in slots
        and name not in _MADE_BY_PYTHON
        and (name in theirs or any(name in vars(base) and vars(base)[name] is value for base in cls.__mro__[1:]))
    }


def _slots_of(cls: type) -> set[str]:
    members = vars(cls).items()
    return {
        name for name, member in members if type(member).__name__ == "member_descriptor" and member.__objclass__ is cls
    }
