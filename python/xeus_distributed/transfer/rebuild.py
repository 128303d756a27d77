"""The receiving half of `pickler`: the functions that its pickles call."""

from __future__ import annotations

import contextlib
import contextvars
import gc
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from types import CellType, CodeType, FunctionType
from typing import Any

from ..common.private_names import relied_on
from . import sources

classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
"""A class keeps its token in every process that it reaches, so it comes home as itself."""
received: weakref.WeakSet[Any] = weakref.WeakSet()
"""The functions and classes that another process defined."""
_filled: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()

_keeps_classes = contextvars.ContextVar("keeps_classes", default=False)
_channels: list[Any] = []
_token_prefix: Callable[[], str | None] = lambda: None  # noqa: E731


def use_channels(channels: list[Any]) -> None:
    """In a starting child: takes what the child has received of `Pickler.channels`."""
    _channels[:] = channels


def use_token_prefix(prefix: Callable[[], str | None]) -> None:
    """Sets where tokens get their prefix.

    Processes with the same prefix give one token to the global classes that each has defined under one name.
    """
    global _token_prefix
    _token_prefix = prefix


def token_of(cls: type, is_global: bool = False) -> str:
    """Gives the class a token if it has none. `is_global` says that `__main__` has the class under its own name."""
    if cls not in tokens:
        prefix = _token_prefix() if is_global else None
        tokens[cls] = os.urandom(16).hex() if prefix is None else f"{prefix}/{cls.__qualname__}"
        classes[tokens[cls]] = cls
    return tokens[cls]


def stand_for(cls: type, token: str) -> None:
    """Makes values of the class that has `token` be rebuilt as values of `cls`."""
    classes[token] = cls


@contextlib.contextmanager
def classes_kept_as_they_are() -> Iterator[None]:
    """Leaves existing classes alone during a load, since a running job's must not take the notebook's later edits."""
    before = _keeps_classes.set(True)
    try:
        yield
    finally:
        _keeps_classes.reset(before)


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def same(value: Any) -> Any:
    return value


def blank(cls: Any) -> Any:
    return cls.__new__(cls)


def make_cell() -> CellType:
    return CellType()


def fill_cell(cell: CellType, state: tuple[Any]) -> None:
    cell.cell_contents = state[0]


def make_function(
    code: CodeType, filename: str, closure: tuple[CellType, ...] | None, source: sources.Source | None
) -> FunctionType:
    """Rebuilds a function with this process's `__main__` as its globals, as if one script had defined everything."""
    sources.remember(source)
    function = FunctionType(_in_file(code, filename), main_namespace(), None, None, closure)
    received.add(function)
    return function


def make_library_function(code: CodeType, closure: tuple[CellType, ...] | None, module: str) -> FunctionType:
    return FunctionType(code, vars(import_module(module)), None, None, closure)


def _in_file(code: CodeType, filename: str) -> CodeType:
    """The code with its file name put back. Some versions of cloudpickle drop the name, and with it the source."""
    if code.co_filename == filename:
        return code
    constants = tuple(
        _in_file(constant, filename) if isinstance(constant, CodeType) else constant for constant in code.co_consts
    )
    return code.replace(co_filename=filename, co_consts=constants)


def fill_attributes(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def channel(position: int) -> Any:
    return _channels[position]


def make_class(
    token: str, make: Callable[..., type], arguments: tuple[Any, ...], source: sources.Source | None
) -> type:
    cls = classes.get(token)
    if cls is None:
        sources.remember(source)
        with _without_subclass_hooks():
            cls = classes[token] = make(*arguments)
        tokens[cls] = token
        received.add(cls)
    return cls


def fill_class(
    cls: Any, state: tuple[Callable[[type, Any], None], Any, str, dict[str, tuple[Any, dict[str, Any]]]]
) -> None:
    # A class that comes home is left alone: what a rank did to its copy must not show here.
    if cls in received and not (_keeps_classes.get() and cls in _filled):
        fill, contents, qualified_name, enum_members = state
        type.__setattr__(cls, "__qualname__", qualified_name)
        # A group's class is filled again when the notebook changes it.
        for name in _filled.get(cls, set()) & vars(cls).keys() - contents[0].keys():
            delattr(cls, name)
        _filled[cls] = set(contents[0])
        with _without_own_setattr(type(cls)):
            fill(cls, contents)
        for name, (value, attributes) in enum_members.items():
            # cloudpickle leaves aliases out.
            with relied_on("Python", "the aliases in an enum stay behind"):
                member = cls._member_map_.pop(name) if name in cls._member_map_ else cls(value)
                cls._member_map_[name] = member
                vars(member).update(attributes)


def library_metaclass(metaclass: type) -> Any:
    return next(base for base in metaclass.__mro__ if base.__module__ != "__main__" and issubclass(base, type))


def make_skeleton(metaclass: type, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> type:
    """Makes an empty class without running a cell's metaclass.

    The metaclass ran when the class was defined, and the attributes that it set arrive with the others.
    """
    return library_metaclass(metaclass).__new__(metaclass, name, bases, dict(namespace))


def adopt_class(cls: type, token: str) -> None:
    """Makes a class that this process defined stand for the class that has `token`."""
    classes[token], tokens[cls] = cls, token
    received.add(cls)


def _without_subclass_hooks() -> contextlib.AbstractContextManager[None]:
    """Suspends the `__init_subclass__` of cells' classes while a subclass is rebuilt.

    The hook ran when the subclass was defined, with arguments that are gone, and what it set is in the pickle.
    """
    return _method_suspended("__init_subclass__", classes.values())


def _without_own_setattr(metaclass: type) -> contextlib.AbstractContextManager[None]:
    return _method_suspended("__setattr__", (base for base in metaclass.__mro__ if base in received))


@contextlib.contextmanager
def _method_suspended(method: str, owners: Iterable[type]) -> Iterator[None]:
    hooks = {owner: vars(owner)[method] for owner in owners if method in vars(owner)}
    try:
        for owner in hooks:
            type.__delattr__(owner, method)
        yield
    finally:
        for owner, hook in hooks.items():
            type.__setattr__(owner, method, hook)


def living_tokens() -> list[str]:
    # A class refers to itself, so only the collector frees it.
    gc.collect()
    return list(classes)


def own_class(token: str) -> type:
    return classes[token]
