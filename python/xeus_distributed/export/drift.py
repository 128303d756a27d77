"""Where running a definition's source again would not give what the notebook holds now."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_UNKNOWN = object()


class Drift(Exception):
    """A difference that no added line can make up for."""


def corrections(
    name: str, value: Any, node: ast.stmt, values: Mapping[str, Any], is_literal: Callable[[Any], bool]
) -> Iterator[str]:
    """The assignments that bring the redefined value up to date."""
    if isinstance(node, ast.ClassDef):
        for base in node.bases:
            now = _simple_value(base, values)
            if isinstance(now, type) and now not in value.__mro__:
                raise Drift(f"its base `{ast.unparse(base)}` has been redefined since")
        written = {
            ast.unparse(target): line.value
            for line in node.body
            if isinstance(line, ast.Assign | ast.AnnAssign)
            for target in getattr(line, "targets", None) or [vars(line)["target"]]
        }
        for attribute, item in vars(value).items():
            if inspect.isfunction(item) and item.__module__ == "__main__" and attribute not in written:
                if item.__qualname__ != f"{value.__qualname__}.{attribute}" and "<locals>" not in item.__qualname__:
                    raise Drift(f"its method `{attribute}` was assigned outside the class")
            elif (
                not attribute.startswith("_")
                and is_literal(item)
                and _simple_value(written.get(attribute), values) != item
            ):
                yield f"{name}.{attribute} = {item!r}"
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        function = inspect.unwrap(value)
        defaults = [*zip(node.args.defaults, function.__defaults__ or (), strict=False)]
        defaults += zip(filter(None, node.args.kw_defaults), (function.__kwdefaults__ or {}).values(), strict=False)
        for written_default, default in defaults:
            if (
                isinstance(written_default, ast.Name)
                and (now := values.get(written_default.id, default)) is not default
                and not (is_literal(now) and is_literal(default) and now == default)
            ):
                raise Drift(f"its default `{written_default.id}` has changed since")


def _simple_value(node: ast.expr | None, values: Mapping[str, Any]) -> Any:
    if isinstance(node, ast.Name):
        return values.get(node.id, _UNKNOWN)
    try:
        return ast.literal_eval(node) if node is not None else _UNKNOWN
    except (ValueError, TypeError):
        return _UNKNOWN
