"""Modules that only a rank could import. Their files come back with the results that need them."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from .. import _core
from ..common.installed import is_installed_file, users_files
from .pickler import Findings

Carried = dict[str, tuple[str, bytes | None]]
"""By module: its file, and that file's text if it is Python."""

_set_apart: dict[Any, tuple[str, dict[str, ModuleType]]] = {}
"""The folder and the loaded modules of each set that has namesakes in the notebook."""


def describe(findings: Iterable[Findings], given_path: list[str]) -> Carried:
    """In a rank: the modules to carry back. `given_path` is where the notebook finds modules too."""
    needed = {name for found in findings for name in (*found.modules, *found.imports)}
    if not any(_is_only_here(name, given_path) for name in needed):
        return {}
    # All of the rank's own modules go, since importing one may import any other.
    carried: Carried = {}
    room = _core.MODULES_LIMIT
    for name in sorted(users_files()):
        if not _is_only_here(name, given_path):
            continue
        file = str(sys.modules[name].__file__)
        text = _text_of(file, sys.modules[name].__loader__) if file.endswith(".py") and room > 0 else None
        room -= len(text or b"")
        carried[name] = file, text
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


def _text_of(file: str, loader: Any = None) -> bytes | None:
    """The file's bytes, or None. They are read through the module's loader, which can also read inside a zip file."""
    with contextlib.suppress(OSError):
        return getattr(loader, "get_data", SourceFileLoader("", file).get_data)(file)
    return None


@contextlib.contextmanager
def provided(carried: Carried, new_folder: Callable[[], str]) -> Iterator[None]:
    """In the notebook: makes the carried modules importable while it loads a parcel.

    `sys.path` gains each module's folder, or else a folder with a temporary copy.
    """
    if carried:
        importlib.invalidate_caches()
    if any(_has_other_version(name, file, text) for name, (file, text) in carried.items()):
        with _in_place_of_namesakes(carried, new_folder):
            yield
        return
    folder_of_copies = ""
    for name, (file, text) in carried.items():
        if name in sys.modules or _file_on(sys.path, name) or _is_found_by_a_hook(name):
            continue
        root = os.path.normpath(os.path.join(file, *[os.pardir] * len(_parts_of(name, file))))
        if _file_on([root], name) != os.path.normpath(file) or (text is not None and _text_of(file) != text):
            root = folder_of_copies = folder_of_copies or new_folder()
            _write(root, name, file, text)
        _add_to_search(root, name)
        importlib.invalidate_caches()
    yield


def _has_other_version(name: str, file: str, text: bytes | None) -> bool:
    own = getattr(sys.modules.get(name), "__file__", None) or _file_on(sys.path, name)
    return own is not None and own != file and text is not None and _text_of(own) != text


@contextlib.contextmanager
def _in_place_of_namesakes(carried: Carried, new_folder: Callable[[], str]) -> Iterator[None]:
    """Puts the rank's modules into `sys.modules` for the block, in place of the notebook's modules of those names.

    The loaded values then keep the rank's classes, and the notebook gets its own modules back.
    """
    tops = {name.partition(".")[0] for name in carried}

    def take_out() -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}

    key = tuple((name, text) for name, (_, text) in carried.items())
    if key not in _set_apart:
        _set_apart[key] = new_folder(), {}
        for name, (file, text) in carried.items():
            _write(_set_apart[key][0], name, file, text)
    (folder, of_rank), of_notebook = _set_apart[key], take_out()
    sys.modules.update(of_rank)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
        of_rank.update(take_out())
        sys.modules.update(of_notebook)


def _parts_of(name: str, file: str) -> list[str]:
    return [*name.split("."), *(["__init__"] if os.path.basename(file).startswith("__init__.") else [])]


def _write(root: str, name: str, file: str, text: bytes | None) -> None:
    if text is not None:
        path = os.path.join(root, *_parts_of(name, file)) + ".py"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as stream:
            stream.write(text)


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
