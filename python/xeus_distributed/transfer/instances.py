"""Instances of the user's classes that ordinary pickling cannot rebuild, or rebuilds wrongly."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

from ..common.installed import is_users_module
from .references import SCALARS


def reduce(value: Any) -> Any:
    kind: Any = type(value)
    if not _is_the_users(kind.__module__) or not kind.__dictoffset__ or issubclass(kind, type):
        return NotImplemented
    if issubclass(kind, BaseException) and kind.__reduce__ is BaseException.__reduce__:
        # Pickle would call the exception's constructor with the message, whatever that constructor takes.
        return _exception, (kind, value.args), (False, vars(value)), None, None, _fill
    has_own_way = kind.__reduce_ex__ is not object.__reduce_ex__ or kind.__reduce__ is not object.__reduce__
    if has_own_way or kind.__getstate__ is not object.__getstate__ or hasattr(kind, "__setstate__"):
        return NotImplemented
    attributes = vars(value)
    is_shared = attributes is value or any(attributes is member for member in vars(kind).values())
    # Pickle asks an empty object for __setstate__, and may put an object in a set before it has its attributes.
    if not (is_shared or hasattr(kind, "__getattr__") or isinstance(kind.__hash__, FunctionType)):
        return NotImplemented
    make, arguments, state, items, pairs = value.__reduce_ex__(5)
    if isinstance(state, tuple):
        return NotImplemented
    scalars = {name: attribute for name, attribute in attributes.items() if type(attribute) in SCALARS}
    return _with_attributes, (make, arguments, scalars), (is_shared, attributes), items, pairs, _fill


_is_the_users = functools.cache(is_users_module)


def _exception(kind: Any, arguments: tuple[Any, ...]) -> Any:
    error = kind.__new__(kind)
    error.args = arguments
    return error


def _with_attributes(make: Callable[..., Any], arguments: tuple[Any, ...], first: dict[str, Any]) -> Any:
    made = make(*arguments)
    vars(made).update(first)
    return made


def _fill(target: Any, state: tuple[bool, dict[str, Any]]) -> None:
    is_shared, attributes = state
    if is_shared:
        object.__setattr__(target, "__dict__", attributes)
    else:
        vars(target).clear()
        vars(target).update(attributes)
