"""Files that a cell reads, adds to and writes back. Finished work must not add its rows a second time."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Container, Iterable
from typing import Any

from .. import _core
from .file_history import FileHistory

Unheard = Callable[[], contextlib.AbstractContextManager[None]]
_COPY = "table"
_listeners: list[Callable[[str], None]] = []


@functools.cache
def _watch() -> None:
    def on_open(*event: Any) -> None:
        # An error here would be raised in the user's call, which may open a descriptor in place of a path.
        with contextlib.suppress(OSError, TypeError, IndexError):
            if _listeners and event[2] & os.O_ACCMODE != os.O_WRONLY:
                _listeners[-1](os.path.abspath(os.fsdecode(event[0])))

    _core.watch_opens(on_open)


class Tables:
    """Keeps a copy of each file that the lines of finished work read, and puts it back if they make it longer."""

    def __init__(
        self, history: FileHistory, paths: Iterable[str], is_cells_read: Callable[[str], bool], unheard: Unheard
    ) -> None:
        """`paths` are the files that have the work's rows already."""
        self._shelf, self._is_cells_read, self._unheard = history.shelf, is_cells_read, unheard
        self._unread, self._found = set(paths), dict[str, os.stat_result]()
        if self._unread:
            _watch()
            _listeners.append(self._on_read)

    def _on_read(self, path: str) -> None:
        if path in self._unread and self._is_cells_read(path):
            self._unread.remove(path)
            self._found[path] = os.stat(path)
            with self._unheard():
                self._shelf.drop(path, [_COPY])
                self._shelf.keep_original(path, _COPY)

    def put_back(self, overwritten: Container[str]) -> None:
        if self._on_read in _listeners:
            _listeners.remove(self._on_read)
        for path, found in self._found.items():
            # A checkpoint that is loaded and saved again has not grown, and is right as it is.
            has_grown = path in overwritten and os.path.isfile(path) and os.path.getsize(path) > found.st_size
            if has_grown and (copy := self._shelf.place_of(path, _COPY)).exists():
                shutil.copyfile(copy, path)
                # The time tells later cells which work wrote the file last.
                os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))
            self._shelf.drop(path, [_COPY])
        self._found = {}
