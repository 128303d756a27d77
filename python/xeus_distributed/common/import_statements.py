"""The modules that import statements name."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
from collections.abc import Iterable, Iterator
from typing import Any


def imported_by(node: ast.AST, package: str) -> Iterator[str]:
    """The modules that an import statement names, with every imported name that may be a submodule."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        with contextlib.suppress(ImportError):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def imports_in(block: Iterable[Any]) -> Iterator[str]:
    """What the statements import as they run, and so not what the bodies of their functions and classes do."""
    for statement in block:
        yield from imported_by(statement, "")
        if not isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            for field in ("body", "handlers", "cases", "orelse", "finalbody"):
                yield from imports_in(getattr(statement, field, ()))
