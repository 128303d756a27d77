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
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path

from ...common.import_statements import imported_by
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


def imports_in(text: str | bytes, package: str = "") -> Iterator[tuple[str, bool]]:
    """Every name that may be a module, and whether it is imported at the top level."""
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text)
        at_top = set(tree.body)
        for node in ast.walk(tree):
            yield from ((name, node in at_top) for name in imported_by(node, package))


def with_their_imports(names: Iterable[str], is_library: Callable[[str], bool]) -> set[str]:
    """The names, their packages, and all that the user's own modules among them import, in functions too."""
    pending, found = list(names), set()
    is_users = functools.cache(
        lambda package: not (is_library(package) if package in sys.modules else is_installed(package))
    )
    for name in pending:
        if name and name not in found:
            found.add(name)
            pending.append(name.rpartition(".")[0])
            if is_users(name.partition(".")[0]) and (spec := find(name)) and spec.origin:
                with contextlib.suppress(OSError):
                    pending += _imports_of_file(spec.origin, os.stat(spec.origin).st_mtime_ns, spec.parent or "")
    return found


@functools.lru_cache(maxsize=1024)
def _imports_of_file(path: str, _changed_at: int, package: str) -> list[str]:
    return [name for name, _ in imports_in(Path(path).read_bytes(), package)]
