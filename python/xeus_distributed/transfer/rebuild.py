"""The receiving half of `pickler`: the functions that its pickles call."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator
from importlib import import_module
from types import CellType, CodeType, FunctionType
from typing import Any

from ..private_names import relied_on
from . import sources

classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
"""A class keeps its token in every process that it reaches, so it comes home as itself."""
received: weakref.WeakSet[Any] = weakref.WeakSet()
"""The functions and classes that another process defined."""


channels: list[Any] = []
"""What a starting child has received of `Pickler.channels`."""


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
    """Its globals are this process's `__main__`, as if one script had defined everything."""
    sources.remember(source)
    function = FunctionType(_in_file(code, filename), main_namespace(), None, None, closure)
    received.add(function)
    return function


def make_library_function(code: CodeType, closure: tuple[CellType, ...] | None, module: str) -> FunctionType:
    return FunctionType(code, vars(import_module(module)), None, None, closure)


def _in_file(code: CodeType, filename: str) -> CodeType:
    """Some versions of cloudpickle drop the file's name, and with it the source."""
    if code.co_filename == filename:
        return code
    constants = tuple(_in_file(one, filename) if isinstance(one, CodeType) else one for one in code.co_consts)
    return code.replace(co_filename=filename, co_consts=constants)


def fill_attributes(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def channel(position: int) -> Any:
    return channels[position]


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
    if cls in received:
        fill, contents, cls.__qualname__, enum_members = state
        fill(cls, contents)
        for name, (value, attributes) in enum_members.items():
            # cloudpickle leaves aliases out.
            with relied_on("Python", "the aliases in an enum stay behind"):
                vars(cls._member_map_.setdefault(name, cls(value))).update(attributes)


@contextlib.contextmanager
def _without_subclass_hooks() -> Iterator[None]:
    """A cell's `__init_subclass__` ran when the class was defined, with arguments that are gone. Its effects travel."""
    hooks = {base: vars(base)["__init_subclass__"] for base in classes.values() if "__init_subclass__" in vars(base)}
    try:
        for base in hooks:
            delattr(base, "__init_subclass__")
        yield
    finally:
        for base, hook in hooks.items():
            fill_attributes(base, {"__init_subclass__": hook})


def own_class(token: str) -> type:
    return classes[token]
