"""Finds modules without importing them, and tells the user's own from installed ones."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import pkgutil
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec

from ..installed import is_installed_file


def find(name: str) -> ModuleSpec | None:
    parent = name.rpartition(".")[0]
    if not parent or name in sys.modules:
        with contextlib.suppress(ImportError, ValueError):
            return importlib.util.find_spec(name)
        return None
    outer = find(parent)
    specs = [
        spec
        for folder in (outer and outer.submodule_search_locations) or ()
        if (finder := pkgutil.get_importer(folder)) and (spec := finder.find_spec(name, None))
    ]
    return max(specs, key=lambda spec: spec.has_location, default=None)


def is_installed(package: str) -> bool:
    if (spec := find(package)) is None:
        return False
    places = [spec.origin] if spec.origin else list(spec.submodule_search_locations or ())
    return all(place in ("built-in", "frozen") or is_installed_file(place) for place in places)


def imported_by(node: ast.AST, package: str) -> Iterator[str]:
    """With every name that may be a submodule."""
    if isinstance(node, ast.Import):
        yield from (one.name for one in node.names)
    elif isinstance(node, ast.ImportFrom):
        with contextlib.suppress(ImportError):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{one.name}" for one in node.names))
