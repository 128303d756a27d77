"""The receiving half of `pickler`: the functions that its pickles call."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from types import CellType, CodeType, FunctionType
from typing import Any

from . import sources

classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
"""A class keeps its token in every process that it reaches, so it comes home as itself."""
received: weakref.WeakSet[Any] = weakref.WeakSet()
"""The functions and classes that another process defined."""


def main_namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def same(value: Any) -> Any:
    return value


def make_cell() -> CellType:
    return CellType()


def fill_cell(cell: CellType, state: tuple[Any]) -> None:
    cell.cell_contents = state[0]


def make_function(code: CodeType, closure: tuple[CellType, ...] | None, source: sources.Source | None) -> FunctionType:
    """Its globals are this process's `__main__`, as if one script had defined everything."""
    sources.remember(source)
    function = FunctionType(code, main_namespace(), None, None, closure)
    received.add(function)
    return function


def fill_attributes(target: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def make_cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def make_class(
    token: str, make: Callable[..., type], arguments: tuple[Any, ...], source: sources.Source | None
) -> type:
    cls = classes.get(token)
    if cls is None:
        sources.remember(source)
        cls = classes[token] = make(*arguments)
        tokens[cls] = token
        received.add(cls)
    return cls


def fill_class(cls: Any, state: tuple[Callable[[type, Any], None], Any, str, dict[str, dict[str, Any]]]) -> None:
    # A class that comes home is left alone: what a rank did to its copy must not show here.
    if cls in received:
        fill, contents, cls.__qualname__, enum_members = state
        fill(cls, contents)
        for name, attributes in enum_members.items():
            vars(cls[name]).update(attributes)


def own_class(token: str) -> type:
    return classes[token]
