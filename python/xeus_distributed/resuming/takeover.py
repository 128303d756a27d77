"""The files that finished work has added to. Its lines run again, and must not add to them a second time."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Container, Iterable, Mapping
from pathlib import Path
from typing import Any

from .. import _core
from . import log_ends
from .file_history import FileHistory
from .file_versions import Listed, contents_of, keep_edited_version, starts_as
from .open_files import move_writers_to_the_end
from .shelf import Overwritten, copy_with_time

Unheard = Callable[[], contextlib.AbstractContextManager[None]]
_listeners: list[Callable[[str], None]] = []


@functools.cache
def _watch() -> None:
    def on_open(*event: Any) -> None:
        # An error here would be raised in the user's call, which may open a descriptor in place of a path.
        with contextlib.suppress(OSError, TypeError, IndexError, _core.Refusal):
            if _listeners and event[2] & os.O_ACCMODE != os.O_WRONLY:
                _listeners[-1](os.path.abspath(os.fsdecode(event[0])))

    _core.watch_opens(on_open)


def _lines_of(contents: bytes) -> list[bytes]:
    return contents.splitlines(keepends=True)


class Takeover:
    """Lets those lines find a log or a table as the first run did, and then puts it back as the takeover found it.

    That includes the file's time, which tells later cells that it is still as they left it.
    """

    def __init__(self, history: FileHistory, work: str, unheard: Unheard) -> None:
        self._history, self._shelf, self._unheard = history, history.shelf, unheard
        self._copy = f"{work}-takeover"
        self._own_lines: dict[str, int | None] = {}
        """How many lines the finished work has left in each log that can be undone, if that is known."""
        self._shared_logs: dict[str, os.stat_result] = {}
        self._unread_tables: dict[str, Callable[[], Any] | None] = {}
        self._read_tables: dict[str, bool] = {}
        """Whether the lines have read the table as the first run did."""
        self._is_cells_read: Callable[[str], bool] = bool

    def mend(self, path: str) -> None:
        """Puts back a file that a takeover had in hand when its session was lost."""
        if not (copy := self._shelf.place_of(path, self._copy)).exists():
            return
        if self._history.has_changed_since(path):
            if self._history.is_appended_to(path):
                self._put_back_log(path, None)
                return
            keep_edited_version(path, os.path.relpath(path), contents_of(str(copy)))
        self._put_back(path)

    def keep_log(self, path: str, is_shared: bool) -> bool:
        """Returns whether the log is now as the work left it, and may be undone."""
        end = None if is_shared else self._history.end_of_log(path)
        if end is not None:
            self._shelf.keep_original(path, self._copy)
        if end is None or not self._shelf.place_of(path, self._copy).exists():
            self._shared_logs[path] = os.stat(path)
            return False
        log_ends.cut_at(path, end)
        self._own_lines[path] = len(_lines_of(Path(path).read_bytes()))
        return True

    def keep_short_log(self, path: str) -> None:
        """For a log that a point's longer copy is going to replace. It may have lines that the copy lacks."""
        self._shelf.keep_original(path, self._copy)
        if self._shelf.place_of(path, self._copy).exists():
            self._shared_logs.pop(path, None)
            self._own_lines[path] = None

    def has_log(self, path: str) -> bool:
        """Whether the log is sure to get all of its present lines back."""
        return path in self._own_lines

    def watch_tables(
        self, paths: Iterable[str], originals: Mapping[str, Callable[[], Any]], is_cells_read: Callable[[str], bool]
    ) -> None:
        """`paths` have the work's rows already. Those that the lines read and then make longer are tables."""
        self._unread_tables, self._is_cells_read = {path: originals.get(path) for path in paths}, is_cells_read
        if self._unread_tables:
            _watch()
            _listeners.append(self._on_read)

    def _on_read(self, path: str) -> None:
        if path not in self._unread_tables or not self._is_cells_read(path):
            return
        read_original = self._unread_tables.pop(path)
        with self._unheard():
            self._shelf.keep_original(path, self._copy)
            if self._shelf.place_of(path, self._copy).exists():
                self._read_tables[path] = False
                if read_original is not None:
                    original, self._read_tables[path] = read_original(), True
                    Path(path).write_bytes(original)

    def cut_table(self, path: str, file: Listed) -> None:
        """Takes out the rows that came after a point, since the lines after its loop add theirs again."""
        if path in self._unread_tables and starts_as(path, file) and os.path.getsize(path) > file.size:
            del self._unread_tables[path]
            self._shelf.keep_original(path, self._copy)
            if self._shelf.place_of(path, self._copy).exists():
                self._read_tables[path] = True
                os.truncate(path, file.size)

    def note_rewritten(self, path: str, before: Overwritten) -> None:
        """Compiled code's reads raise no event, so a file that it makes longer counts as a table."""
        if path in self._unread_tables:
            del self._unread_tables[path]
            self._shelf.keep_overwritten(path, self._copy, before)
            self._read_tables[path] = False

    def end(self, overwritten: Container[str]) -> None:
        if self._on_read in _listeners:
            _listeners.remove(self._on_read)
        while self._read_tables:
            path, was_undone = self._read_tables.popitem()
            found = self._shelf.place_of(path, self._copy).stat().st_size
            size = os.path.getsize(path) if os.path.isfile(path) else 0
            # A checkpoint that is loaded and saved again keeps its size, and is right as it is.
            if size < found if was_undone else path in overwritten and size > found:
                self._put_back(path)
            self._shelf.drop(path, [self._copy])
        while self._own_lines:
            self._put_back_log(*self._own_lines.popitem())
        while self._shared_logs:
            # The cell may have deleted its log.
            with contextlib.suppress(OSError):
                _cut_repeated_lines(*self._shared_logs.popitem())

    def _put_back(self, path: str) -> None:
        copy_with_time(self._shelf.place_of(path, self._copy), path)
        move_writers_to_the_end(path)
        self._shelf.drop(path, [self._copy])

    def _put_back_log(self, path: str, own_lines: int | None) -> None:
        """More lines than the work had written show that somebody else has added some meanwhile. Those stay.

        Without `own_lines`, a log that was found with as many lines has only been edited.
        """
        lines = _lines_of(Path(path).read_bytes()) if os.path.isfile(path) else []
        self._put_back(path)
        found = _lines_of(Path(path).read_bytes())
        if len(lines) > (own_lines or len(found)):
            known, was_emptied = set(found), not own_lines and lines[: len(found)] == found
            with open(path, "ab") as log:
                log.writelines(lines[len(found) :] if was_emptied else (line for line in lines if line not in known))


def _cut_repeated_lines(path: str, found: os.stat_result) -> None:
    """For a log that others may be writing to, so that it cannot be undone."""
    if os.path.getsize(path) > found.st_size:
        contents = Path(path).read_bytes()
        if set(_lines_of(contents[found.st_size :])) <= set(_lines_of(contents[: found.st_size])):
            os.truncate(path, found.st_size)
            os.utime(path, ns=(found.st_atime_ns, found.st_mtime_ns))
