"""Where running a definition's source again would not give what the notebook holds now."""

from __future__ import annotations

import abc
import ast
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from ...transfer.names import names_of_node
from .literals import is_literal

Function = ast.FunctionDef | ast.AsyncFunctionDef
_UNKNOWN = object()


class Drift(Exception):
    """A difference that no added line can make up for."""


def corrections(value: Any, node: ast.stmt, values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The attributes to assign, so that the redefined value is up to date."""
    if isinstance(node, ast.ClassDef):
        yield from _class_corrections(value, node, values)
    elif isinstance(node, Function):
        function = inspect.unwrap(value)
        if not node.decorator_list and (function is not value or getattr(value, "__qualname__", "") != node.name):
            raise Drift("it was wrapped after its definition; use the wrapper as a decorator")
        if inspect.isfunction(function) and function.__name__ == node.name:
            _check_defaults(function, node, values)
        if inspect.isfunction(value) and not node.decorator_list:
            yield from vars(value).items()


def _class_corrections(cls: type, node: ast.ClassDef, values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for base in node.bases:
        now = _value_now(base, values)
        if isinstance(now, type) and now not in cls.__mro__:
            raise Drift(f"its base `{ast.unparse(base)}` has been redefined since")
    methods = {line.name: line for line in node.body if isinstance(line, Function)}
    written = {
        ast.unparse(target): line.value
        for line in node.body
        if isinstance(line, ast.Assign | ast.AnnAssign)
        for target in getattr(line, "targets", None) or [vars(line)["target"]]
    }
    # Decorators and metaclasses put values of their own in a class.
    is_plain = type(cls) in (type, abc.ABCMeta) and not node.decorator_list
    for name, item in vars(cls).items():
        if inspect.isfunction(item) and item.__module__ == "__main__" and name not in written:
            if item.__qualname__ != f"{cls.__qualname__}.{name}" and "<locals>" not in item.__qualname__:
                raise Drift(f"its method `{name}` was assigned outside the class")
            if name in methods and not methods[name].decorator_list:
                above = (other for other, line in written.items() if line and line.lineno < methods[name].lineno)
                _check_defaults(
                    item, methods[name], {**values, **{attribute: vars(cls).get(attribute) for attribute in above}}
                )
        elif not name.startswith("__") and (name in written or not name.startswith("_")):
            now = _value_now(written.get(name), values)
            was_replaced = is_plain and not hasattr(item, "__get__") and not isinstance(item, type)
            is_known = now is not _UNKNOWN or name not in written
            if (is_literal(item) or (was_replaced and is_known)) and not _is_same(now, item):
                yield name, item


def _check_defaults(function: Any, node: Function, values: Mapping[str, Any]) -> None:
    defaults = [*zip(node.args.defaults, function.__defaults__ or (), strict=False)]
    defaults += zip(filter(None, node.args.kw_defaults), (function.__kwdefaults__ or {}).values(), strict=False)
    for written, default in defaults:
        now = _value_now(written, values) if names_of_node(written).now else _UNKNOWN
        can_tell = isinstance(written, ast.Name) or is_literal(default)
        if can_tell and now is not _UNKNOWN and not _is_same(now, default):
            raise Drift(f"its default `{ast.unparse(written)}` has changed since")


def _is_same(now: Any, then: Any) -> bool:
    """Whether two values are equal. True also where `==` gives no plain answer, as for two arrays."""
    if now is then or type(now) is not type(then):
        return now is then
    if type(now) is dict:
        now, then = list(now.items()), list(then.items())
    if type(now) in (list, tuple):
        return len(now) == len(then) and all(map(_is_same, now, then))
    try:
        return (now == then) is not False
    except Exception:
        # A value's own `==` may raise anything, as for arrays of different shapes.
        return True


def _value_now(node: ast.expr | None, values: Mapping[str, Any]) -> Any:
    """An expression's current value, or `_UNKNOWN` if it has a call, since a call could change the notebook."""
    if node is None or any(isinstance(part, ast.Call | ast.NamedExpr | ast.Lambda) for part in ast.walk(node)):
        return _UNKNOWN
    try:
        return eval(compile(ast.Expression(node), "<export>", "eval"), {}, values)
    except Exception:
        # The expression is the user's, and what it reads may have been deleted or changed since.
        return _UNKNOWN
