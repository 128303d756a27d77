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
from collections.abc import Callable
from typing import Any

from .. import _core
from ..common.kinds import CachedFunction, has_only_attributes, instance_of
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
_HOLDERS_OF_FUNCTIONS = (types.FunctionType, types.MethodType, property, classmethod, staticmethod)
_PICKLING, _CHANGING = {"__reduce__", "__reduce_ex__", "__getstate__"}, {"__setstate__", "__setitem__", "__next__"}
_IMMUTABLE, _MADE_AT_RUN_TIME, _TRACKED_BY_COLLECTOR = 1 << 8, 1 << 9, 1 << 14
_GENERATORS = (
    ("random", "Random"),
    ("torch", "Generator"),
    *(("numpy.random", name) for name in ("Generator", "RandomState")),
)
_generators_met: set[int] = set()
_counted_as_drawn_from: set[int] = set()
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
    members = {name for base in kind.__mro__[:-1] for name in vars(base)}
    is_compiled = not kind.__flags__ & _MADE_AT_RUN_TIME or kind.__flags__ & _IMMUTABLE
    if is_compiled and "__get__" in members and kind not in _HOLDERS_OF_FUNCTIONS:
        return Treatment.WHOLE
    # Compiled state can be compared only where it can be pickled, and needs to be only where it can be changed.
    if members & _PICKLING and members & _CHANGING and "__call__" not in members:
        return Treatment.BY_DIGEST
    return Treatment.BY_PARTS if kind.__flags__ & _TRACKED_BY_COLLECTOR or kind.__dictoffset__ else Treatment.WHOLE


def digest_of(value: Any) -> object:
    """None for a value that cannot be read, which is then never asked again."""
    found = fingerprints.of(value)
    if is_generator(value):
        _generators_met.add(id(value))
    return (found, id(value) in _counted_as_drawn_from) if found.is_complete else None


def is_generator(value: Any) -> bool:
    return any(instance_of(value, *kind) for kind in _GENERATORS)


def count_generators_as_drawn_from(is_wanted: Callable[[int], bool]) -> None:
    """Makes the next look report those of the generators, by id. Only one that goes to the ranks can move on."""
    _counted_as_drawn_from.update(filter(is_wanted, _generators_met))
    _generators_met.clear()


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
