"""The data files that a cell has read. Skipped turns read none, so only this list shows that the data has changed."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .. import _core
from ..common.installed import is_installed_file
from .errors import ResumeError
from .file_history import FileHistory
from .file_versions import status_of
from .files import Files
from .shelf import Overwritten

_FILES_IN_A_PAGE = 4096
_NOT_DATA = ("/proc", "/sys", "/etc", "/usr", "/lib", "/run", "/var/lib", "/var/cache", sys.prefix)


class _ReadFile(NamedTuple):
    """A file that the cell has read, or a folder that it has listed."""

    name: str
    """The path from the notebook's folder, if the file is inside it."""
    size: int
    changed_at_ns: int
    digest: int
    is_writable: bool


def _digest_of_folder(path: str) -> int:
    return _core.hash_bytes(json.dumps(sorted(name for name in os.listdir(path) if name[0] != ".")).encode())


def _as_it_is_now(path: str, file: _ReadFile) -> _ReadFile:
    status = os.stat(path)
    if (status.st_size, status.st_mtime_ns) == (file.size, file.changed_at_ns):
        return file
    digest = _digest_of_folder(path) if os.path.isdir(path) else _core.digest_of_file(os.fsencode(path))
    return file._replace(size=status.st_size, changed_at_ns=status.st_mtime_ns, digest=digest)


def _may_be_own_write(history: FileHistory, path: str) -> bool:
    """The run may have written to the file after its last point. What others add to its log is no data either."""
    return not history.has_changed_since(path) or history.is_appended_to(path)


class ReadFiles:
    """Picks the data from what the core sees the process and its forks read, as a loader's workers are.

    The list is kept in pages, so that all points share the blobs of the full ones.
    """

    def __init__(self, files: Files) -> None:
        self._files, self._folder = files, os.path.join(files.folder, "")
        self._has_data: dict[str, bool] = {}
        self._full_pages: list[bytes] = []
        self._last_page: list[_ReadFile] = []
        self._writable: list[_ReadFile] = []
        """These are data only for as long as the cell has not written to them."""
        self._inherited: list[str] = []
        self._log: _core.ReadLog | None = None
        self._thread = threading.get_ident()

    def open(self, results: Iterable[str]) -> None:
        """For when we have put files back ourselves. `results` are the paths that points will put back."""
        ignored = (top for top in _NOT_DATA if not Path(self._folder).is_relative_to(top))
        self._log = _core.ReadLog([os.fsencode(f"{top}/") for top in ignored])
        self._log.follow_rewrites(os.fsencode(self._folder), self._pass_on_rewrites)
        for path in (*self._inherited, *results):
            self._log.claim(os.fsencode(path))
        # The copy that we make of such a file reads it too, which must not hide that the cell has read it.
        self._inherited, self._files.before_overwriting = [], self._take_notes

    def close(self) -> None:
        if self._log is not None:
            self._pass_on_rewrites()
            self._log.close()

    def _pass_on_rewrites(self) -> None:
        """Python's main thread calls it as soon as the compiled code has returned."""
        assert self._log is not None
        for path, existed, contents, at in self._log.take_rewrites() if threading.get_ident() == self._thread else ():
            # An error here would be raised in the user's code.
            with contextlib.suppress(OSError, _core.Refusal):
                self._files.note_rewritten(os.fsdecode(path), Overwritten(contents, at) if existed else None)

    def _take_notes(self) -> None:
        assert self._log is not None
        for path, size, changed_at_ns, digest, is_writable in self._log.take():
            self._add_if_data(os.fsdecode(path).rstrip("/"), size, changed_at_ns, digest, is_writable)

    def pass_on_writes(self) -> None:
        """Has `Files` follow what compiled code has written in the notebook's folder, which raises no audit event."""
        assert self._log is not None
        self._pass_on_rewrites()
        for path in map(os.fsdecode, self._log.take_written()):
            if path.startswith(self._folder):
                self._files.note_written(path, is_open=True)

    def _may_have_data(self, folder: str) -> bool:
        if folder not in self._has_data:
            is_inside = Path(folder).is_relative_to(self._folder)
            is_of_system = not is_inside and any(map(Path(folder).is_relative_to, _NOT_DATA))
            is_users = not (is_of_system or is_installed_file(f"{folder}/"))
            self._has_data[folder] = is_users and self._files.is_unwritten(f"{folder}/*")
        return self._has_data[folder]

    def _add_if_data(self, path: str, size: int, changed_at_ns: int, digest: int, is_writable: bool) -> None:
        # Code is compared before the cell starts, and there its comments do not count.
        if path.endswith((".py", ".ipynb")) or not self._may_have_data(os.path.dirname(path) if digest else path):
            return
        name = path.removeprefix(self._folder)
        if digest:
            self._add(_ReadFile(name, size, changed_at_ns, digest, is_writable or self._files.has_overwritten(path)))
        elif f"{path}/" != self._folder and path not in sys.path:
            # The cell may have deleted the folder since.
            with contextlib.suppress(OSError):
                self._add(_ReadFile(name, size, changed_at_ns, _digest_of_folder(path), False))

    def _add(self, file: _ReadFile) -> None:
        (self._writable if file.is_writable else self._last_page).append(file)
        if len(self._last_page) == _FILES_IN_A_PAGE:
            self._full_pages.append(json.dumps(self._last_page).encode())
            self._last_page = []

    def store(self, put: Callable[[Any], str]) -> list[str]:
        """Returns the names of the blobs with the list."""
        self._take_notes()
        self._writable = [
            file
            for file in self._writable
            if status_of(os.path.join(self._folder, file.name)) == (file.size, file.changed_at_ns)
        ]
        if self._writable:
            # Only the time tells the run's own later writes from somebody else's.
            self._files.events.show_life()
        return [put(page) for page in (*self._full_pages, json.dumps(self._last_page + self._writable).encode())]

    def go_on_from(self, pages: Iterable[Any], history: FileHistory, is_result: Callable[[str], bool]) -> None:
        """Takes an earlier run's list over. Raises `ResumeError` if its data has changed.

        A folder counts only if the run has read from it, since libraries list folders for ends of their own.
        """
        earlier = (_ReadFile(*fields) for page in pages for fields in json.loads(bytes(page)))
        by_path = {os.path.join(self._folder, file.name): file for file in earlier}
        folders = set(filter(os.path.isdir, by_path))
        with_files = {Path(folder) for folder in set(map(os.path.dirname, by_path.keys() - folders))}
        read_from = {str(folder) for inner in with_files for folder in (inner, *inner.parents)}
        self._inherited = list(by_path)
        for path, file in by_path.items():
            counts = path in read_from if path in folders else os.path.isfile(path)
            now = _as_it_is_now(path, file) if counts else file
            is_same = now.digest == file.digest
            if not is_same and not (_may_be_own_write(history, path) if file.is_writable else is_result(path)):
                raise ResumeError(
                    f"the {'folder' if path in folders else 'file'} {file.name} has changed since that run read it; "
                    "if that does not matter to the training, write resume=always"
                )
            self._add(now if is_same else file)
