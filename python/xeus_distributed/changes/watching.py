"""What the core's `ModuleWatch` asks about the objects that it meets in modules."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import functools
import io
import logging
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from ..common.installed import is_users_module
from ..common.kinds import CachedFunction, instance_of
from ..transfer import fingerprints
from ..transfer.references import SCALARS
from .edits import Mark, Step, attributes_of, read, results_in_cache
from .ownership import home_of, is_of_one_process, is_users_code

IGNORED_NAMES = frozenset(
    {"__builtins__", "__spec__", "__loader__", "__cached__", "__warningregistry__", "__slotnames__", "_abc_impl"}
    | {"__annotations__", "__annotations_cache__", "__dict__", "__weakref__", "__dataclass_fields__"}
)
"""The attributes that Python and pickle fill in as they go."""
# Streams are each process's own, and an adapter carries loggers.
_WITHOUT_SETTINGS = {
    *SCALARS, types.ModuleType, types.CodeType, types.FrameType, types.TracebackType, weakref.ref, frozenset,
    io.IOBase.__base__, logging.Logger, logging.Handler,
}  # fmt: skip
_WEAK_TABLES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_ASKED = {contextvars.ContextVar, threading.local, CachedFunction, *_WEAK_TABLES}
_HOLDERS_OF_FUNCTIONS = (types.FunctionType, types.MethodType, property, classmethod, staticmethod)
_PICKLING, _CHANGING = {"__reduce__", "__reduce_ex__", "__getstate__"}, {"__setstate__", "__setitem__", "__next__"}
_IMMUTABLE, _MADE_AT_RUN_TIME, _TRACKED_BY_COLLECTOR = 1 << 8, 1 << 9, 1 << 14
_GENERATORS = (
    ("random", "Random"), ("torch", "Generator"), ("numpy.random", "Generator"), ("numpy.random", "RandomState"),
)  # fmt: skip


class Treatment(enum.IntEnum):
    """How the instances of a class are watched. The core's `module_watch::treatment` has the same numbers."""

    WHOLE = 0
    BY_PARTS = 1
    BY_DIGEST = 2
    BY_ASKING = 3


class Rules:
    """Tells the core's `ModuleWatch` which objects to watch, and how.

    The core calls these methods, and reads the first two attributes, by their names.
    """

    IGNORED_NAMES = IGNORED_NAMES
    Mark = Mark

    def __init__(self) -> None:
        self.takes_digests = True
        """False while a compiled library's modules are added, whose thousands of compiled objects are no settings."""
        self._generators_met: set[int] = set()
        self._generators_known: set[int] = set()
        self._counted_as_drawn_from: set[int] = set()

    @staticmethod
    def is_foreign(module: str) -> bool:
        """Whether the module's classes and functions are left alone, wherever else they are found."""
        return is_of_one_process(module)

    @staticmethod
    def treatment_of(kind: Any) -> Treatment:
        # A metaclass may compare and hash classes in its own way.
        bases = set(map(id, kind.__mro__))
        if not bases.isdisjoint(map(id, _ASKED)):
            return Treatment.BY_ASKING
        if kind is not io.StringIO and kind is not io.BytesIO and not bases.isdisjoint(map(id, _WITHOUT_SETTINGS)):
            return Treatment.WHOLE
        if (home := home_of(kind)) != "__main__" and is_of_one_process(f"{home}.{kind.__name__}"):
            return Treatment.WHOLE
        members = {name for base in kind.__mro__[:-1] for name in vars(base)}
        is_compiled = not kind.__flags__ & _MADE_AT_RUN_TIME or kind.__flags__ & _IMMUTABLE
        if is_compiled and "__get__" in members and kind not in _HOLDERS_OF_FUNCTIONS:
            return Treatment.WHOLE
        # Compiled state can be compared only where it can be pickled, and needs to be only where it can be changed.
        is_constant = kind.__hash__ not in (None, object.__hash__) and "__setitem__" not in members
        if members & _PICKLING and members & _CHANGING and "__call__" not in members and not is_constant:
            return Treatment.BY_DIGEST
        return Treatment.BY_PARTS if kind.__flags__ & _TRACKED_BY_COLLECTOR or kind.__dictoffset__ else Treatment.WHOLE

    def digest_of(self, value: Any) -> object:
        """None for a value that is not to be read, or cannot be. It is then never asked about again."""
        if not self.takes_digests or (digest := fingerprints.of_surface(value)) is None:
            return None
        if id(value) not in self._generators_known and is_generator(value):
            self._generators_met.add(id(value))
        return digest, id(value) in self._counted_as_drawn_from

    def count_generators_as_drawn_from(self, is_wanted: Callable[[int], bool]) -> None:
        """Makes the next look report, as changed, each newly met generator whose id `is_wanted` accepts.

        A generator has to go to the ranks as an edit, or their draws could not move the notebook's on.
        """
        self._counted_as_drawn_from.update(filter(is_wanted, self._generators_met))
        self._generators_known |= self._generators_met
        self._generators_met.clear()

    @staticmethod
    def parts_of(owner: Any) -> list[tuple[Step, Any]]:
        """The parts that Python keeps for each thread or context, in a function's cache, or behind weak references."""
        # A subclass may not be ready, as a thread's own object is not before its `__init__` has run on this thread.
        with contextlib.suppress(Exception):
            return Rules._asked_parts_of(owner)
        return []

    @staticmethod
    def _asked_parts_of(owner: Any) -> list[tuple[Step, Any]]:
        kind = type(owner)
        if kind is CachedFunction:
            return [(_interned_step("cached", call), result) for call, result in results_in_cache(owner).items()]
        if kind is contextvars.ContextVar:
            steps = [_interned_step("context", None)]
        elif issubclass(kind, weakref.WeakSet):
            steps = [_interned_step("member", member) for member in list(owner) if is_users_code(member)]
        elif issubclass(kind, _WEAK_TABLES):
            # Any other entry is a note about an object of this process, which dies with that object.
            entries = ((key, value) for key, value in list(owner.items()) if type(key) is str or is_users_code(key))
            steps = [
                _interned_step("item", key)
                for key, value in entries
                if type(key) is not str or is_users_module(home_of(value))
            ]
        else:
            steps = [_interned_step("attribute", name) for name in attributes_of(owner) or ()]
        return [(step, value) for step in steps if (value := read(owner, step)) is not Mark.ABSENT]


def is_generator(value: Any) -> bool:
    return any(instance_of(value, *kind) for kind in _GENERATORS)


_interned_step = functools.cache(Step)
"""Gives one object for equal steps, since the watch compares keys by identity."""
