"""The data files that a cell has read. Skipped turns read none, so only this list shows that the data has changed."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .. import _core
from ..common.installed import is_installed_file
from .errors import ResumeError

_LONGEST_LIST = 96 << 10
"""The bytes of the list, which then has about a thousand files. A loader that shuffles makes those a fair sample."""
_PIECE, _MOST_PIECES = 1 << 20, 32
_NOT_DATA = ("/etc", "/usr", "/run", sys.prefix)
_listeners: list[Callable[..., None]] = []


class ReadFile(NamedTuple):
    """A file that the cell has read, or a folder that it has listed."""

    name: str
    """The path from the notebook's folder, if the file is inside it."""
    size: int
    changed_at_ns: int
    digest: int


@functools.cache
def _watch() -> None:
    _core.watch_opens_and_listings(lambda *arguments: _listeners[-1](*arguments) if _listeners else None)


def _digest_of(path: str) -> int:
    """Of a folder's names or a file's contents. A large file is read only in evenly spaced pieces."""
    if os.path.isdir(path):
        return _core.hash_bytes(json.dumps(sorted(name for name in os.listdir(path) if name[0] != ".")).encode())
    contents = memoryview(_core.Mapping(path))
    starts = range(0, len(contents), max(_PIECE, len(contents) // _MOST_PIECES))
    return hash((len(contents), *(_core.hash_bytes(contents[start : start + _PIECE]) for start in starts)))


def _has_changed(path: str, file: ReadFile) -> bool:
    status = os.stat(path)
    return (status.st_size, status.st_mtime_ns) != (file.size, file.changed_at_ns) and _digest_of(path) != file.digest


class ReadFiles:
    """Lists what the cell's own thread reads, and what its forks do, as a loader's workers are."""

    def __init__(self, folder: str, is_followed: Callable[[str], bool]) -> None:
        self._folder, self._is_followed = folder, is_followed
        self._thread, self._seen = threading.get_ident(), {folder}
        # Forks share this file, and each line that they add to it stays whole.
        self._list, name = tempfile.mkstemp()
        os.unlink(name)
        fcntl.fcntl(self._list, fcntl.F_SETFL, os.O_APPEND)
        _watch()
        _listeners.append(self.note_read)

    def close(self) -> None:
        _listeners.remove(self.note_read)
        os.close(self._list)

    def note_read(self, path: Any, _mode: Any = None, flags: int = os.O_RDONLY) -> None:
        # An error here would be raised in the user's call.
        with contextlib.suppress(OSError, TypeError, _core.Refusal):
            is_read = threading.get_ident() == self._thread and flags & os.O_ACCMODE == os.O_RDONLY
            if not is_read or os.fstat(self._list).st_size > _LONGEST_LIST:
                return
            if (path := os.path.abspath(os.fsdecode(path))) not in self._seen:
                self._seen.add(path)
                self._add_if_data(path)

    def _add_if_data(self, path: str) -> None:
        is_inside = Path(path).is_relative_to(self._folder)
        is_of_system = not is_inside and any(map(Path(path).is_relative_to, _NOT_DATA))
        # Code is compared before the cell starts, and there its comments do not count.
        is_code = is_installed_file(path) or path.endswith((".py", ".ipynb")) or path in sys.path
        if not (is_of_system or is_code) and self._is_followed(path) and (os.path.isfile(path) or os.path.isdir(path)):
            status, name = os.stat(path), os.path.relpath(path, self._folder) if is_inside else path
            self._add(ReadFile(name, status.st_size, status.st_mtime_ns, _digest_of(path)))

    def _add(self, file: ReadFile) -> None:
        os.write(self._list, f"{json.dumps(file)}\n".encode())

    def listed(self) -> list[ReadFile]:
        lines = os.pread(self._list, os.fstat(self._list).st_size, 0).split(b"\n")[:-1]
        return list({file.name: file for file in (ReadFile(*json.loads(line)) for line in lines)}.values())

    def go_on_from(self, earlier: Iterable[ReadFile], is_result: Callable[[str], bool]) -> None:
        """Takes an earlier run's list over. Raises `ResumeError` if its data has changed.

        A folder counts only if the run has read from it, since libraries list folders for ends of their own.
        """
        by_path = {os.path.join(self._folder, file.name): file for file in earlier}
        self._seen.update(by_path)
        read_from = {str(folder) for path in by_path if not os.path.isdir(path) for folder in Path(path).parents}
        for path, file in by_path.items():
            is_folder = os.path.isdir(path)
            counts = path in read_from if is_folder else os.path.isfile(path)
            if counts and _has_changed(path, file) and not is_result(path):
                raise ResumeError(
                    f"the {'folder' if is_folder else 'file'} {file.name} has changed since that run read it; "
                    "if that does not matter to the training, write resume=always"
                )
            self._add(file)
