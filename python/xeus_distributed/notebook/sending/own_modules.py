"""Finds modules without importing them, and tells the user's own from installed ones."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import os
import pkgutil
import sys
import warnings
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path

from ...common.installed import is_installed_file


def find(name: str) -> ModuleSpec | None:
    # A namespace folder looks its package up in sys.modules, which lacks a package whose import failed half-way.
    with contextlib.suppress(KeyError):
        return _find(name)
    return None


def _find(name: str) -> ModuleSpec | None:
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
    """The modules that an import statement names, with every imported name that may be a submodule."""
    if isinstance(node, ast.Import):
        yield from (one.name for one in node.names)
    elif isinstance(node, ast.ImportFrom):
        with contextlib.suppress(ImportError):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (module, *(f"{module}.{one.name}" for one in node.names))


def imports_in(text: str | bytes, package: str = "") -> Iterator[tuple[str, bool]]:
    """Every name that may be a module, and whether it is imported at the top level."""
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        at_top = set(tree.body)
        for node in ast.walk(tree):
            yield from ((name, node in at_top) for name in imported_by(node, package))


def with_their_imports(names: Iterable[str]) -> set[str]:
    """The names, their packages, and all that the user's own modules among them import, in functions too."""
    pending, found = list(names), set()
    for name in pending:
        if name and name not in found:
            found.add(name)
            pending.append(name.rpartition(".")[0])
            if not is_installed(name.partition(".")[0]) and (spec := find(name)) and spec.origin:
                with contextlib.suppress(OSError):
                    pending += _imports_of_file(spec.origin, os.stat(spec.origin).st_mtime_ns, spec.parent or "")
    return found


@functools.lru_cache(maxsize=1024)
def _imports_of_file(path: str, _changed_at: int, package: str) -> list[str]:
    return [name for name, _ in imports_in(Path(path).read_bytes(), package)]
