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
_listeners: list[Callable[[tuple[Any, ...]], None]] = []


class ReadFile(NamedTuple):
    name: str
    """The path from the notebook's folder, if the file is inside it."""
    size: int
    changed_at_ns: int
    digest: int


@functools.cache
def _watch() -> None:
    _core.watch_opens(lambda *arguments: _listeners[-1](arguments) if _listeners else None)


def _digest_of(path: str, size: int) -> int:
    """Reads a large file only in evenly spaced pieces."""
    contents = memoryview(_core.Mapping(path)) if size else memoryview(b"")
    starts = range(0, size, max(_PIECE, size // _MOST_PIECES))
    return hash((size, *(_core.hash_bytes(contents[start : start + _PIECE]) for start in starts)))


def _line_of(file: ReadFile) -> bytes:
    return f"{json.dumps(file)}\n".encode()


class ReadFiles:
    """Lists what the cell's own thread opens to read, and what its forks do, as a loader's workers are."""

    def __init__(self, folder: str, is_followed: Callable[[str], bool]) -> None:
        self._folder, self._is_followed = folder, is_followed
        self._thread, self._seen = threading.get_ident(), set[str]()
        # Forks share this file, and each line that they add to it stays whole.
        self._list, name = tempfile.mkstemp()
        os.unlink(name)
        fcntl.fcntl(self._list, fcntl.F_SETFL, os.O_APPEND)
        _watch()
        _listeners.append(self._on_open)

    def close(self) -> None:
        _listeners.remove(self._on_open)
        os.close(self._list)

    def _on_open(self, arguments: tuple[Any, ...]) -> None:
        # An error here would be raised in the user's call.
        with contextlib.suppress(OSError, TypeError, _core.Refusal):
            is_read = threading.get_ident() == self._thread and arguments[2] & os.O_ACCMODE == os.O_RDONLY
            if not is_read or os.fstat(self._list).st_size > _LONGEST_LIST:
                return
            if (path := os.path.abspath(os.fsdecode(arguments[0]))) not in self._seen:
                self._seen.add(path)
                self._note(path)

    def _note(self, path: str) -> None:
        is_inside = Path(path).is_relative_to(self._folder)
        is_of_system = not is_inside and any(map(Path(path).is_relative_to, _NOT_DATA))
        # Code is compared before the cell starts, and there its comments do not count.
        is_code = is_installed_file(path) or path.endswith((".py", ".ipynb"))
        if not (is_of_system or is_code) and self._is_followed(path) and os.path.isfile(path):
            status, name = os.stat(path), os.path.relpath(path, self._folder) if is_inside else path
            digest = _digest_of(path, status.st_size)
            os.write(self._list, _line_of(ReadFile(name, status.st_size, status.st_mtime_ns, digest)))

    def listed(self) -> list[ReadFile]:
        lines = os.pread(self._list, os.fstat(self._list).st_size, 0).split(b"\n")[:-1]
        return list({file.name: file for file in (ReadFile(*json.loads(line)) for line in lines)}.values())

    def go_on_from(self, earlier: Iterable[ReadFile], is_written: Callable[[str], bool]) -> None:
        """Takes an earlier run's list over. Raises `ResumeError` if a file that the work only reads has changed."""
        for file in earlier:
            path = os.path.join(self._folder, file.name)
            if os.path.isfile(path) and not is_written(path):
                status = os.stat(path)
                is_untouched = (status.st_size, status.st_mtime_ns) == (file.size, file.changed_at_ns)
                if not is_untouched and _digest_of(path, status.st_size) != file.digest:
                    raise ResumeError(
                        f"the file {file.name} has changed since that run read it; "
                        "if that does not matter to the training, write resume=always"
                    )
            self._seen.add(path)
            os.write(self._list, _line_of(file))
