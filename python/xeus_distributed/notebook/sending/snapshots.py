"""Chooses the folders whose Python files a run keeps as they are at its start."""

from __future__ import annotations

import ast
import functools
import os
import sys
from collections.abc import Iterator

from ... import _core
from ...common.installed import is_installed_file
from ..text.body import Body
from . import own_modules

_snapshots = _core.ModuleSnapshots()


def take(options: _core.Options, body: Body) -> _core.MemoryFile | None:
    """A snapshot of the user's Python files. A cell with `into=` gets none, since it uses its job's."""
    if options.into:
        return None
    folders = [".", *sys.path, *_added_to_path(body), *_of_loaded_modules(len(sys.modules)), *_of_imports(body)]
    roots = dict.fromkeys(map(os.path.abspath, folders))
    return _snapshots.take([os.fsencode(root) for root in roots if not is_installed_file(f"{root}/")])


def _added_to_path(body: Body) -> Iterator[str]:
    """The folders that the cell adds to sys.path, such as the ".." in `sys.path.append(os.path.abspath(".."))`."""
    if "sys.path" not in body.text:
        return
    for call in ast.walk(body.tree):
        if isinstance(call, ast.Call) and ast.unparse(call.func) in ("sys.path.append", "sys.path.insert"):
            texts = (node.value for node in ast.walk(call) if isinstance(node, ast.Constant))
            yield from (os.path.expanduser(text) for text in texts if isinstance(text, str))


@functools.lru_cache(maxsize=1)
def _of_loaded_modules(_how_many_are_loaded: int) -> list[str]:
    """The folders of the user's loaded modules, since an editable install need not be on sys.path."""
    packages = (module for name, module in list(sys.modules.items()) if "." not in name and name != "__main__")
    files = (getattr(module, "__dict__", {}).get("__file__") for module in packages)
    return [os.path.dirname(file) for file in files if isinstance(file, str) and not is_installed_file(file)]


def _of_imports(body: Body) -> Iterator[str]:
    for package in {name.partition(".")[0] for name in body.imports}:
        if package not in sys.modules and (spec := own_modules.find(package)) and spec.has_location and spec.origin:
            yield os.path.dirname(spec.origin)
