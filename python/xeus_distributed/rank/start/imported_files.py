"""Whether a new process's imports would still find what a template's have found."""

from __future__ import annotations

import contextlib
import os
import sys

from ... import _core
from ...common.installed import is_installed_file


class ImportedFiles:
    def __init__(self) -> None:
        self._path = [os.fspath(entry) or "." for entry in sys.path]
        self._folders = list(map(_contents, self._path))
        self._known: set[str] = set()
        self._batches: list[tuple[list[bytes], int]] = []

    def note_new_modules(self) -> None:
        modules = [sys.modules[name] for name in sys.modules.keys() - self._known]
        self._known.update(sys.modules)
        files = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
        paths = [os.fsencode(file) for file in files if isinstance(file, str)]
        self._batches.append((paths, _core.version_of_files(paths)))

    def leave_to_parent(self) -> None:
        """In a fork of a template, whose parent checks its own files before it passes an order on."""
        self._path, self._folders, self._batches = [], [], []

    def have_changed(self) -> bool:
        return list(map(_contents, self._path)) != self._folders or any(
            _core.version_of_files(paths) != version for paths, version in self._batches
        )


def _contents(folder: str) -> object:
    with contextlib.suppress(OSError):
        if not os.path.isdir(folder):
            return os.stat(folder).st_mtime_ns
        if is_installed_file(os.path.join(folder, "")):
            return set(os.listdir(folder)) - {"__pycache__"}
        # The user's folders change with every checkpoint. Only a module that could shadow an installed one matters.
        with os.scandir(folder) as entries:
            return {
                entry.name
                for entry in entries
                if entry.name.endswith((".py", ".so", ".dist-info"))
                or (entry.is_dir() and os.path.exists(f"{entry.path}/__init__.py"))
            }
    return None
