"""Whether a new process's imports would still find what a template's have found."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator

from ... import _core
from ...common.import_entries import package_of
from ...common.installed import is_installed_file, is_users_spec


class ImportedFiles:
    """Records the folders on `sys.path` and the files that imports have read, to tell when a template is stale."""

    def __init__(self) -> None:
        self._path = [os.fspath(entry) or "." for entry in sys.path]
        self._folders = list(map(_contents, self._path))
        self._known: set[str] = set()
        self._batches: list[tuple[list[bytes], int]] = []
        self._read: list[bytes] | None = None
        self._hears_opens = False

    @contextlib.contextmanager
    def noting_reads(self, entry: str) -> Iterator[None]:
        """A library in one of the user's folders may read files of theirs as it is imported, which they may edit."""
        spec = None if package_of(entry) in sys.modules else importlib.util.find_spec(package_of(entry))
        if spec is not None and is_users_spec(spec) and not self._hears_opens:
            self._hears_opens = True
            _core.watch_opens(self._note_open)
        self._read = []
        try:
            yield
        finally:
            read, self._read = self._read, None
            self._batches.append((read, _core.version_of_files(read)))

    def _note_open(self, path: object, *_: object) -> None:
        if self._read is not None and isinstance(path, str | bytes | os.PathLike):
            file = os.path.abspath(os.fsdecode(path))
            if not (is_installed_file(file) or file.startswith(("/proc/", "/sys/", "/dev/")) or "__pycache__" in file):
                self._read.append(os.fsencode(file))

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
