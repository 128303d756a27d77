"""The import, or the statement of a cell, that a value came from."""

from __future__ import annotations

import ast
import gc
import inspect
import linecache
import re
import sys
from types import FunctionType, ModuleType
from typing import Any

from ...transfer import sources, standard
from ...transfer.pickler import lookup


def needs_own_import(module: str) -> bool:
    """Whether some cell imported the module by name. Any other module came with its package."""
    cells = filter(None, map(sources.find, list(linecache.cache)))
    statement = re.compile(rf"^\s*(import|from)\b.*[\s,]{re.escape(module)}(?![\w.])", re.MULTILINE)
    return any(statement.search(source.text) for source in cells)


def import_of(name: str, value: Any) -> str | None:
    if isinstance(value, ModuleType):
        return f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
    module, own_name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    # Each process has its own sys.argv or random generator, and a copy would be cut off from it.
    singletons = standard.singletons()
    if id(value) in singletons:
        module, own_name = singletons[id(value)].place
        if "." in own_name:
            return f"import {module}; {name} = {module}.{own_name}"
    elif callable(value) and id(getattr(value, "__self__", None)) in singletons:
        module = singletons[id(value.__self__)].place[0]
    if not isinstance(module, str) or not isinstance(own_name, str) or module == "__main__":
        return None
    # The shortest path is the public one: torch.utils.data, not torch.utils.data.dataloader.
    parts = module.split(".")
    for owner in (".".join(parts[:length]) for length in range(1, len(parts) + 1)):
        if lookup(sys.modules.get(owner), own_name) is value:
            return f"from {owner} import {own_name}" + ("" if own_name == name else f" as {name}")
    return None


def statement_of(name: str, value: Any) -> tuple[ast.stmt, sources.Source] | None:
    """The top-level statement of a cell that made this function or class under this name."""
    if isinstance(value, type):
        source, line = sources.find_class(value) if value.__module__ == "__main__" else None, None
    else:
        function = _undecorated(name, value)
        if not isinstance(function, FunctionType):
            return None
        source, line = sources.find(function.__code__.co_filename), function.__code__.co_firstlineno
    if source is None:
        return None
    for node in reversed(ast.parse(source.text).body):
        if isinstance(node, sources.Definition):
            if node.name == name and line in (None, sources.first_line(node)):
                return node, source
        elif (
            isinstance(value, type)
            and isinstance(node, ast.Assign)
            and ast.unparse(node.targets[0]) == name == value.__name__
        ) or (
            isinstance(node, ast.Assign)
            and isinstance(node.value, ast.Lambda)
            and node.value.lineno == line
            and ast.unparse(node.targets[0]) == name
        ):
            return node, source
    return None


def _undecorated(name: str, value: Any) -> Any:
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        return inspect.unwrap(value)
    # A decorator that does not use functools.wraps has the function in its closure.
    functions = [value] if isinstance(value, FunctionType) else []
    for function in functions:
        if function.__qualname__ == name:
            return function
        inner = gc.get_referents(*function.__closure__ or ())
        functions += [
            referent for referent in inner if isinstance(referent, FunctionType) and referent not in functions
        ]
    return value
