"""The settings that people compare runs by: a configuration's fields, and a function's arguments."""

from __future__ import annotations

import ast
import contextlib
import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any

from ...transfer.names import names_in
from ...transfer.paths import attributes_of
from ...transfer.references import SCALARS

_MOST_FIELDS, _DEEPEST = 40, 2


def reached_from(names: Iterable[str], variables: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The variables of those names, and those that the notebook's functions among them read."""
    pending = list(dict.fromkeys(names))
    for name in pending:
        if name not in variables:
            continue
        yield name, (value := variables[name])
        if type(value) is FunctionType and value.__module__ == "__main__":
            used = names_in(value.__code__)
            pending += [other for other in dict.fromkeys([*used.now, *used.later]) if other not in pending]


def fields_of(name: str, value: Any, is_typed: Callable[[str], bool]) -> Iterator[tuple[str, Any]]:
    """Each with a label such as `CFG.lr`. A field's name has to be in the notebook's text, or it may be a secret."""
    kind = type(value)
    if kind is functools.partial and type(value.func) is FunctionType:
        # A call with the wrong arguments fails in the ranks, with Python's own message.
        with contextlib.suppress(TypeError):
            bound = inspect.signature(value.func, follow_wrapped=False).bind_partial(*value.args, **value.keywords)
            bound.apply_defaults()
            for parameter, argument in bound.arguments.items():
                yield f"{value.func.__name__}({parameter})", argument
                yield from fields_of(parameter, argument, is_typed)
        return
    yield from _fields_in(name, value, is_typed, _DEEPEST, only_changed=False)
    if _is_dataclass(arguments := dict(attributes_of(value)).get("args")):
        yield from fields_of(f"{name}.args", arguments, is_typed)


def _fields_in(
    name: str, value: Any, is_typed: Callable[[str], bool], depth: int, only_changed: bool
) -> Iterator[tuple[str, Any]]:
    fields = type(value).__dataclass_fields__ if _is_dataclass(value) else {}
    # `TrainingArguments` has over a hundred.
    only_changed |= len(fields) > _MOST_FIELDS
    for field, part in _named_parts(value).items():
        if type(field) is not str or field.startswith("_") or not (fields or is_typed(field)):
            continue
        if depth and (inner := list(_fields_in(f"{name}.{field}", part, is_typed, depth - 1, only_changed))):
            yield from inner
        elif not (only_changed and field in fields and _is_default(part, fields[field].default)):
            yield f"{name}.{field}", part._value_ if issubclass(type(part), enum.Enum) else part


def assigned_in(tree: ast.AST) -> set[str]:
    """The labels of the fields that a cell assigns. What they held before it is none of its settings."""
    stored = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return set(map(ast.unparse, stored))


def _is_dataclass(value: Any) -> bool:
    return "__dataclass_fields__" in vars(type(value))


def _named_parts(value: Any) -> Mapping[Any, Any]:
    kind = type(value)
    if kind is type and value.__module__ == "__main__":
        return {name: part for base in reversed(value.__mro__) for name, part in vars(base).items()}
    if _is_dataclass(value):
        attributes = dict(attributes_of(value))
        return {name: attributes[name] for name in kind.__dataclass_fields__ if name in attributes}
    if kind.__name__ in ("Namespace", "SimpleNamespace"):
        return dict(attributes_of(value))
    if kind.__module__ == "__main__" and all(base.__module__ == "__main__" for base in kind.__mro__[:-1]):
        of_class = {name: part for name, part in _named_parts(kind).items() if type(part) is not FunctionType}
        return of_class | dict(attributes_of(value))
    return {}


def _is_default(value: Any, default: Any) -> bool:
    value = value._value_ if issubclass(type(value), enum.Enum) else value
    if type(value) in (list, dict):
        return not value
    if _is_dataclass(value):
        # Those of its fields that differ have been listed.
        return True
    return type(value) in SCALARS and type(default) in SCALARS and value == default
