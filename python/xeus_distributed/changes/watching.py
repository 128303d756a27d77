"""What the core's `ModuleWatch` asks about the objects that it meets in modules."""

from __future__ import annotations

import contextvars
import enum
import functools
import io
import logging
import sys
import threading
import types
import weakref
from typing import Any

from .. import _core
from ..common.kinds import CachedFunction, has_only_attributes
from ..transfer import fingerprints
from ..transfer.references import SCALARS
from .edits import Mark, Step, attributes_of, read, results_in_cache
from .ownership import is_of_one_process, is_users_code

IGNORED_NAMES = frozenset(
    {"__builtins__", "__spec__", "__loader__", "__cached__", "__warningregistry__", "__slotnames__", "_abc_impl"}
    | {"__annotations__", "__annotations_cache__", "__dict__", "__weakref__", "__dataclass_fields__"}
)
"""The attributes that Python and pickle fill in as they go."""
_WITHOUT_SETTINGS = (types.ModuleType, types.CodeType, types.FrameType, types.TracebackType, weakref.ref, frozenset)
# Streams are each process's own, and an adapter carries loggers.
_OF_OUTPUT = (io.IOBase.__base__, logging.Logger, logging.Handler)
_TRACKED_BY_COLLECTOR = 1 << 14
_WEAK_TABLES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)


class Treatment(enum.IntEnum):
    WHOLE = 0
    BY_PARTS = 1
    BY_DIGEST = 2
    BY_ASKING = 3


def new_watch() -> _core.ModuleWatch:
    return _core.ModuleWatch(sys.modules[__name__])


def is_foreign(module: str) -> bool:
    """Whether the module's classes and functions are left alone, wherever else they are found."""
    return is_of_one_process(module)


def treatment_of(kind: type) -> Treatment:
    if any(base in (contextvars.ContextVar, threading.local, CachedFunction, *_WEAK_TABLES) for base in kind.__mro__):
        return Treatment.BY_ASKING
    if kind in SCALARS or any(base in (*_WITHOUT_SETTINGS, *_OF_OUTPUT) for base in kind.__mro__):
        return Treatment.WHOLE
    if kind.__module__ != "__main__" and is_of_one_process(f"{kind.__module__}.{kind.__name__}"):
        return Treatment.WHOLE
    members = [vars(base) for base in kind.__mro__[:-1]]
    # Only a class that says how it is pickled can hand compiled state over, and one that is hashed by value has none.
    is_pickled = any(name in own for own in members for name in ("__reduce__", "__reduce_ex__", "__getstate__"))
    is_constant = kind.__hash__ not in (None, object.__hash__) and not hasattr(kind, "__setitem__")
    if is_pickled and not is_constant and not any("__call__" in own or "__get__" in own for own in members):
        return Treatment.BY_DIGEST
    return Treatment.BY_PARTS if kind.__flags__ & _TRACKED_BY_COLLECTOR or kind.__dictoffset__ else Treatment.WHOLE


def digest_of(value: Any) -> object:
    """None for a value that cannot be read, which is then never asked again."""
    found = fingerprints.of(value)
    return found if found.is_complete else None


def parts_of(owner: Any) -> list[tuple[Step, Any]]:
    """The parts that Python keeps for each thread or context, in a function's cache, or behind weak references."""
    if type(owner) is CachedFunction:
        results = results_in_cache(owner).items()
        return [(_the_same(Step("cached", call)), result) for call, result in results if _can_change(result)]
    if type(owner) is contextvars.ContextVar:
        steps = [Step("context")]
    elif isinstance(owner, weakref.WeakSet):
        steps = [Step("member", member) for member in list(owner) if is_users_code(member)]
    elif isinstance(owner, _WEAK_TABLES):
        # Any other entry is a note about an object of this process, which dies with that object.
        steps = [Step("item", key) for key, value in list(owner.items()) if is_users_code(key) or is_users_code(value)]
    else:
        steps = [Step("attribute", name) for name in attributes_of(owner) or ()]
    parts = ((_the_same(step), read(owner, step)) for step in steps)
    return [(step, value) for step, value in parts if value is not Mark.ABSENT]


def _can_change(result: Any) -> bool:
    """Only a result that somebody can have changed is more than a cache."""
    return type(result) in (dict, list, set) or (has_only_attributes(type(result)) and not callable(result))


@functools.cache
def _the_same(step: Step) -> Step:
    """The watch compares keys by identity."""
    return step
