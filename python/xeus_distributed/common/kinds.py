"""Tells what kind of object a value is, without importing its library or running its code."""

from __future__ import annotations

import functools
import sys
import threading
from types import FunctionType, ModuleType
from typing import Any

CachedFunction: Any = type(functools.cache(len))
_LOCKS = (type(threading.Lock()), type(threading.RLock()))


def instance_of(value: Any, module: str, name: str) -> bool:
    """`isinstance` without importing the module or asking the value, whose `__class__` may be a proxy's."""
    cls = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return cls is not None and cls in type(value).__mro__


def has_class_named(value: Any, name: str) -> bool:
    """Tests by name, for a framework's class that has no public place or has moved between versions."""
    return any(cls.__name__ == name and cls.__module__ != "__main__" for cls in type(value).__mro__)


def has_only_attributes(kind: type) -> bool:
    """Whether the class is written in Python without slots, so that an instance keeps everything in its dictionary."""
    return bool(kind.__dictoffset__) and all(
        cls.__basicsize__ <= _Plain.__basicsize__ and not cls.__itemsize__ and not vars(cls).get("__slots__")
        for cls in kind.__mro__[:-1]
    )


class _Plain:
    """Gives the size of an instance that has nothing but its dictionary."""


def is_lock(value: Any) -> bool:
    return type(value) in _LOCKS


def is_model_or_optimizer(value: Any) -> bool:
    return instance_of(value, "torch.nn", "Module") or instance_of(value, "torch.optim", "Optimizer")


def stage_of(value: Any) -> int:
    """A value's place in the order of sending: 0 for modules, 1 for scalars, 2 for code, and 3 for all other data.

    Rebuilding an object can run its class's code, so the globals that code is likely to read go first.
    """
    kind = type(value)
    if issubclass(kind, ModuleType):
        return 0
    if issubclass(kind, str | int | float | None):
        return 1
    return 2 if issubclass(kind, type | FunctionType) else 3


def is_data(value: Any) -> bool:
    """Whether the value is none of a module, a scalar, a class and a function."""
    return stage_of(value) == 3
