"""Modules that only a rank could import. Their files come back with the results that need them."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable
from importlib.machinery import PathFinder
from typing import Any

from .. import _core
from ..common.installed import is_installed_file, users_files
from .pickler import Findings
from .scan import TransferError

Carried = dict[str, tuple[str, bytes | None, bool]]
"""By module: its file, the file's text if it is Python, and whether the notebook's path has a module of that name."""


def describe(findings: Iterable[Findings], given_path: list[str]) -> Carried:
    """In a rank: the modules to carry back. `given_path` is where the notebook finds modules too."""
    needed = {name for one in findings for name in (*one.modules, *one.imports)}
    if not any(_is_only_here(name, given_path) for name in needed):
        return {}
    # All of the rank's own modules go, since importing one may import any other.
    carried: Carried = {}
    room = _core.MODULES_LIMIT
    for name in (name for name in sorted(users_files()) if _is_only_here(name, given_path)):
        file = str(sys.modules[name].__file__)
        text = _text_of(file) if file.endswith(".py") and room > 0 else None
        room -= len(text or b"")
        carried[name] = file, text, _file_on(given_path, name) is not None
    return carried


def _is_only_here(name: str, given_path: list[str]) -> bool:
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if name in ("__main__", "__mp_main__") or not isinstance(file, str) or is_installed_file(file):
        return False
    found = _file_on(given_path, name)
    return found is None or os.path.realpath(found) != os.path.realpath(file)


def _file_on(path: list[str], name: str) -> str | None:
    spec = None
    for part in name.split("."):
        if (spec := PathFinder.find_spec(part, path)) is None:
            return None
        path = list(spec.submodule_search_locations or ())
    return spec.origin if spec else None


def _text_of(file: str) -> bytes | None:
    try:
        with open(file, "rb") as stream:
            return stream.read()
    except OSError:
        return None


def provide(carried: Carried, new_folder: Callable[[], str]) -> None:
    """Adds each module's folder to the notebook's `sys.path`, as in one script, or else a temporary copy."""
    copies = ""
    for name, (file, text, has_namesake) in carried.items():
        importlib.invalidate_caches()
        own = getattr(sys.modules.get(name), "__file__", None) or _file_on(sys.path, name)
        if own is not None and has_namesake and own != file and _text_of(own) != text:
            raise TransferError(f"its results need the module {name} from {file}, and the notebook's is {own}")
        if own is not None or name in sys.modules or _is_found_by_a_hook(name):
            continue
        parts = [*name.split("."), *(["__init__"] if os.path.basename(file).startswith("__init__.") else [])]
        root = os.path.normpath(os.path.join(file, *[os.pardir] * len(parts)))
        if _file_on([root], name) != os.path.normpath(file) or (text is not None and _text_of(file) != text):
            if text is None:
                continue
            root = copies = copies or new_folder()
            os.makedirs(os.path.join(root, *parts[:-1]), exist_ok=True)
            with open(os.path.join(root, *parts) + ".py", "wb") as stream:
                stream.write(text)
        _add_to_search(root, name)
    if carried:
        importlib.invalidate_caches()


def _is_found_by_a_hook(name: str) -> bool:
    """Whether only an import hook finds the module, as for a package that pip installed in editable mode."""
    top = name.partition(".")[0]
    return PathFinder.find_spec(top) is None and top not in sys.modules and importlib.util.find_spec(top) is not None


def _add_to_search(root: str, name: str) -> None:
    parent = name.rpartition(".")[0]
    while parent and parent not in sys.modules:
        parent = parent.rpartition(".")[0]
    search: Any = getattr(sys.modules[parent], "__path__", []) if parent else sys.path
    if (folder := os.path.join(root, *parent.split(".")) if parent else root) not in search:
        search.append(folder)
