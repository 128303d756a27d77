"""Sorts objects by the way in which their state is read and put back."""

from __future__ import annotations

import collections
import enum
import functools
import io
import logging
import pathlib
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

from ...common.installed import is_installed_file, is_users_module
from ...common.kinds import CachedFunction, is_lock
from ...transfer import frameworks, paths
from ...transfer.fingerprints.exact import as_plain_data
from ...transfer.graph import classes_named, module_classes, optimizer_classes, tensor_classes
from ...transfer.sent_generators import is_generator
from . import guarded

MANY = 1000
"""The items from which a container of plain data is read as a whole."""
CONTAINERS = (dict, list, collections.deque, set)
_DEEPEST = 12
_IMMUTABLE_TYPE = 1 << 8
_OF_CLASS_STATEMENTS = 1 << 9 | 1 << 10 | 1 << 14
"""The flags of a class that is on the heap, can be a base, and is known to the collector."""
_ATOMS = (type(None), bool, int, float, complex, str, bytes, range, enum.Enum, pathlib.PurePath)
_FROZEN = (tuple, MethodType, functools.partial, staticmethod, classmethod, property, CachedFunction, threading.local)
_HOLDERS = (object, *CONTAINERS, collections.OrderedDict, collections.defaultdict, SimpleNamespace, CellType)
_HANDLES = (io.IOBase, socket.socket, threading.Thread, logging.Logger, logging.Handler)
_OF_THE_LAUNCH = ("torch.distributed.", "accelerate.state")
"""The modules whose objects say how this process was started, and what it is connected to."""
_refusing_classes: dict[type, bool] = {}


class Kind(enum.Enum):
    ATOM = enum.auto()
    """A value that cannot change, and whose identity means nothing."""
    CODE = enum.auto()
    """A module, or a library's class or function. A pickle names it."""
    FIXED = enum.auto()
    """What belongs to the process, as a file or a progress bar does. It is left as the new run has made it."""
    HOLDER = enum.auto()
    """An object whose state is the other objects in its slots."""
    FROZEN = enum.auto()
    """A holder whose slots cannot be assigned."""
    BULK = enum.auto()
    """Numbers, or a compiled object, which are read as a whole."""
    ITERATOR = enum.auto()


def is_users_class(cls: type) -> bool:
    return any(is_users_module(getattr(base, "__module__", None)) for base in cls.__mro__)


def is_users_function(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    return not is_installed_file(file) and not file.startswith("<frozen ")


def _native_base(cls: type) -> type:
    """The first base class that no `class` statement has made."""
    return next(
        base
        for base in cls.__mro__
        if base.__flags__ & (_OF_CLASS_STATEMENTS | _IMMUTABLE_TYPE) != _OF_CLASS_STATEMENTS
        or type(vars(base).get("__new__")) is BuiltinFunctionType
    )


def _is_plain(value: Any) -> bool:
    return type(value) in (dict, list, tuple) and len(value) < MANY and as_plain_data(value) is not None


def _refuses_pickling(compiled: Any) -> bool:
    """One object answers for its class, since pickling may take long."""
    if (cls := type(compiled)) not in _refusing_classes:
        try:
            compiled.__reduce_ex__(5)
        except Exception:
            # Compiled classes refuse with errors of all kinds.
            _refusing_classes[cls] = True
    return _refusing_classes.setdefault(cls, False)


class Sorter:
    """Gives each object its `Kind`. It caches answers by id, so it is valid only while the objects do not change."""

    def __init__(self) -> None:
        self._of_class: dict[type, Kind] = {}
        self._may_be_machinery: set[type] = set()
        self._may_wrap: set[type] = set()
        self._is_machinery: dict[int, bool] = {}
        self.is_users_class: Callable[[Any], bool] = functools.cache(is_users_class)
        self._training = (*module_classes(), *optimizer_classes())
        self._stateful = (
            *self._training,
            *tensor_classes(),
            *frameworks.launcher_classes(),
            *classes_named("torch.utils.data.DataLoader", "torch.utils.data.Dataset"),
        )

    def kind_of(self, value: Any) -> Kind:
        cls = type(value)
        if (kind := self._of_class.get(cls) or self._kind_of_class(value)) is Kind.CODE:
            is_users = is_users_function(value) if cls is FunctionType else False
            is_users |= issubclass(cls, type) and self.is_users_class(value) and not issubclass(value, enum.Enum)
            return Kind.HOLDER if is_users else kind
        if issubclass(cls, guarded.CLASSES):
            return Kind.FIXED if guarded.is_channel(value) else kind
        if cls in self._may_wrap and self.is_wrapper(value):
            return Kind.BULK
        return Kind.FIXED if cls in self._may_be_machinery and self._holds_handle(value, 0) else kind

    def _kind_of_class(self, value: Any) -> Kind:
        if (cls := type(value)) not in self._of_class:
            self._of_class[cls] = self._kind_of_instances(value)
        return self._of_class[cls]

    def _kind_of_instances(self, value: Any) -> Kind:
        cls = type(value)
        if issubclass(cls, (*_ATOMS, *classes_named("numpy.generic", "torch.dtype", "torch.device", "torch.Size"))):
            return Kind.ATOM
        if issubclass(cls, type | ModuleType | FunctionType | BuiltinFunctionType | CodeType):
            return Kind.CODE
        if issubclass(cls, self._stateful):
            return Kind.HOLDER
        if cls in (io.BytesIO, io.StringIO) or guarded.shared_bytes_of(value) is not None:
            return Kind.BULK
        if issubclass(cls, (*_HANDLES, *weakref.ProxyTypes, weakref.ref)) or is_lock(value):
            return Kind.FIXED
        if all(hasattr(cls, level) for level in ("debug", "info", "warning")) and not self.is_users_class(cls):
            # Another library's logger, such as loguru's.
            return Kind.FIXED
        if issubclass(cls, (*_FROZEN, *classes_named("numpy.random.Generator"))):
            return Kind.FROZEN
        is_holder = _native_base(cls) in _HOLDERS and not is_generator(value)
        if is_holder and (cls in _HOLDERS or self.is_users_class(cls)):
            return Kind.HOLDER
        if hasattr(cls, "__next__"):
            return Kind.ITERATOR
        if not is_holder:
            return Kind.BULK
        # A class that says how it is stored knows that some of its state is worth storing.
        if not hasattr(cls, "state_dict") and not any("__getstate__" in vars(base) for base in cls.__mro__[:-1]):
            if str(cls.__module__).startswith(_OF_THE_LAUNCH):
                return Kind.FIXED
            self._may_be_machinery.add(cls)
        elif hasattr(cls, "__setstate__"):
            self._may_wrap.add(cls)
        return Kind.HOLDER

    def is_wrapper(self, value: Any) -> bool:
        """Whether its state is in one compiled part that only its own methods can store, as a polars frame's is."""
        if self._kind_of_class(value) is not Kind.HOLDER or type(value) not in self._may_wrap:
            return False
        attributes = paths.attributes_of(value).values()
        parts = [part for part in attributes if self._kind_of_class(part) is not Kind.ATOM and not _is_plain(part)]
        return len(parts) == 1 and self._kind_of_class(parts[0]) is Kind.BULK and _refuses_pickling(parts[0])

    def is_machinery(self, value: Any) -> bool:
        return self.kind_of(value) is Kind.FIXED

    def _holds_handle(self, value: Any, depth: int) -> bool:
        """Whether a library's object leads to a file, a thread or a lock through no object but libraries'."""
        if id(value) not in self._is_machinery:
            self._is_machinery[id(value)] = False
            parts = [part for _, part in paths.parts_of(value)] if depth < _DEEPEST else []
            if not any(issubclass(type(part), self._training) for part in parts):
                self._is_machinery[id(value)] = any(self._leads_to_handle(part, depth + 1) for part in parts)
        return self._is_machinery[id(value)]

    def _leads_to_handle(self, part: Any, depth: int) -> bool:
        cls = type(part)
        if issubclass(cls, _HANDLES) or is_lock(part):
            return not issubclass(cls, logging.Logger)
        is_small_container = cls in (dict, list, tuple) and len(part) < MANY
        is_librarys_holder = self._kind_of_class(part) is Kind.HOLDER and cls in self._may_be_machinery
        return (is_small_container or is_librarys_holder) and self._holds_handle(part, depth)


def is_dtensor(value: Any) -> bool:
    return type(value).__name__ == "DTensor" and "torch.distributed" in sys.modules
