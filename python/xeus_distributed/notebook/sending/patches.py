"""Finds the statements with which one module changes another as it is imported: patches, registrations and edits."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator, Mapping, Set
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from ...changes.ownership import is_left_alone
from .own_modules import imported_by

_REGISTERS = re.compile(r"(^|_)(register|patch|monkeypatch)(_|$)|^add_(safe_globals|constructor|representer)$|^pandas$")
_CHANGES_DATA = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear"}
_ABSENT = object()


class Change(NamedTuple):
    """A statement that may be a patch, depending on what its first name is."""

    path: tuple[str, ...]
    kind: str
    """What the statement changes or does: one of "attribute", "data" and "call"."""


def statements_of(block: Iterable[Any]) -> Iterator[ast.stmt]:
    """The statements that run with the block, and so not the bodies of functions and classes."""
    for statement in block:
        if isinstance(statement, ast.stmt):
            yield statement
        if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for field in ("body", "handlers", "cases", "orelse", "finalbody"):
                yield from statements_of(getattr(statement, field, ()))


def imports_in(tree: ast.Module, package: str | None = None) -> Iterator[str]:
    """The modules that the top level imports, with every imported name that may be a submodule."""
    for node in statements_of(tree.body):
        yield from imported_by(node, package or "")


def changes_in(tree: ast.Module) -> Iterator[Change]:
    for statement in statements_of(tree.body):
        for node, kind in _candidates(statement):
            if path := _path_of(node):
                yield Change(path, kind)


def _candidates(statement: ast.stmt) -> Iterator[tuple[ast.expr, str]]:
    for target in getattr(statement, "targets", [statement.target] if isinstance(statement, ast.AugAssign) else ()):
        if isinstance(target, ast.Attribute):
            yield target, "attribute"
        elif isinstance(target, ast.Subscript):
            yield target.value, "data"
    for decorator in getattr(statement, "decorator_list", ()):
        if (path := _path_of(called := getattr(decorator, "func", decorator))) and _REGISTERS.search(path[-1]):
            yield called, "call"
    if (
        isinstance(statement, ast.Expr)
        and isinstance(call := statement.value, ast.Call)
        and (path := _path_of(call.func))
    ):
        if path == ("setattr",) and call.args:
            yield ast.Attribute(call.args[0], ""), "attribute"
        elif _REGISTERS.search(path[-1]):
            yield call.func, "call"
        elif isinstance(call.func, ast.Attribute) and path[-1] in _CHANGES_DATA:
            yield call.func.value, "data"


def _path_of(node: ast.expr) -> tuple[str, ...]:
    if isinstance(node, ast.Attribute):
        return (*start, node.attr) if (start := _path_of(node.value)) else ()
    return (node.id,) if isinstance(node, ast.Name) else ()


def _home_of(name: str, value: Any) -> str:
    """The dotted name of a module, class or function. Any other value has none."""
    if issubclass(type(value), ModuleType):
        return str(vars(value).get("__name__", ""))
    return f"{getattr(value, '__module__', '')}.{name}" if issubclass(type(value), type | FunctionType) else ""


def packages_named_in(namespace: Mapping[str, Any]) -> set[str]:
    """The only packages that `package_changed_by` can give for this namespace."""
    return {_home_of(name, value).partition(".")[0] for name, value in list(namespace.items())}


def package_changed_by(change: Change, namespace: Mapping[str, Any]) -> str | None:
    root = namespace.get(change.path[0])
    if not (home := _home_of(change.path[0], root)):
        return None
    package = home.partition(".")[0]
    if is_left_alone(place := ".".join([home, *change.path[1:]])) or place.startswith("torch.backends."):
        return None
    target = root
    for name in change.path[1:]:
        target = getattr(target, "__dict__", {}).get(name, _ABSENT)
    if change.kind == "data" and not issubclass(type(target), Mapping | list | Set):
        return None
    return None if change.kind == "attribute" and _is_original(target, change.path[-1], package) else package


def _is_original(value: Any, name: str, package: str) -> bool:
    """Whether a patch has been taken off again."""
    home = getattr(value, "__globals__", {}).get("__name__") or getattr(value, "__module__", None) or package
    return callable(value) and getattr(value, "__name__", None) == name and home.lstrip("_").startswith(package)
