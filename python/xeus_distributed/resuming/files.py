"""The files that skipped code has written. A later run needs them as they were at the resume point."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from .. import _core
from .errors import ResumeError

Status = tuple[int, int]
"""A file's size, and the time of its last change."""
_LEAST_ROOM_FOR_COPIES = 256 << 20
_OF_THE_SYSTEM = ("/proc", "/sys", "/dev/null")
_ASIDE = ".superseded"
_listeners: list[Callable[[str, tuple[Any, ...]], None]] = []


class Listed(NamedTuple):
    name: str
    """The path from the notebook's folder, if the file is inside it."""
    size: int
    digest: int
    copy: str
    """The name of a blob. Only the latest of many large files have one, since only those are written again."""


class Event(NamedTuple):
    """A line of a run's list of files. A later run takes back what came after the point that it goes on from."""

    name: str
    step: int
    is_new: bool
    """Otherwise the run has deleted the file."""


@functools.cache
def _watch() -> None:
    _core.watch_file_changes(lambda event, arguments: _listeners[-1](event, arguments) if _listeners else None)


def _status_of(path: str) -> Status | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_size, status.st_mtime_ns) if os.path.isfile(path) else None


def _contents_of(path: str) -> Any:
    return memoryview(_core.Mapping(path)) if os.path.getsize(path) else b""


def _is_inside(path: str, folder: str) -> bool:
    return Path(path).is_relative_to(folder)


def _is_temporary(name: str) -> bool:
    return os.path.isabs(name) and _is_inside(name, tempfile.gettempdir())


class Files:
    """Follows what the cell's own thread writes and deletes."""

    def __init__(self, stores: list[str], step: Callable[[], int | None], record: Callable[[Event], None]) -> None:
        """`step` gives the steps so far, inside a loop that trains."""
        self.folder = os.getcwd()
        self._stores, self._step, self._record = stores, step, record
        self._set_aside: list[str] = []
        self._owner = os.getpid(), threading.get_ident()
        self._written: set[str] = set()
        self._listed: set[str] = set()
        self._digests: dict[str, tuple[Status, int]] = {}
        _watch()
        _listeners.append(self._on_event)

    def close(self) -> None:
        _listeners.remove(self._on_event)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (os.getpid(), threading.get_ident()) != self._owner:
            return
        # An error here would be raised in the user's call.
        with contextlib.suppress(OSError, TypeError, _core.Refusal):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if event == "open":
                return self.note_written(path)
            inside = [one for one in self._written if one == path or one.startswith(path + os.sep)]
            for removed in self._listed.intersection(inside):
                self._record(Event(self._name_of(removed), 0, False))
            if event == "os.rename":
                target = os.path.abspath(os.fsdecode(arguments[1]))
                for moved in inside or [path]:
                    self.note_written(target + moved.removeprefix(path))

    def note_written(self, path: Any) -> None:
        """Libraries keep their caches in hidden folders."""
        path = os.path.abspath(os.fsdecode(path))
        folders = Path(self._name_of(path)).parts[:-1]
        is_cache = any(folder.startswith(".") or folder == "__pycache__" for folder in folders)
        if path in self._written or is_cache or any(_is_inside(path, one) for one in (*self._stores, *_OF_THE_SYSTEM)):
            return
        self._written.add(path)
        if (step := self._step()) is not None and not os.path.exists(path) and not _is_temporary(self._name_of(path)):
            self._record(Event(self._name_of(path), step, True))

    def _name_of(self, path: str) -> str:
        return os.path.relpath(path, self.folder) if _is_inside(path, self.folder) else path

    def statuses(self, values: Iterable[Any]) -> dict[str, Status]:
        """The open files among the values count too, whenever they were opened, and are flushed first."""
        for file in (value for value in values if issubclass(type(value), io.IOBase)):
            # A file may be closed, or have no path.
            with contextlib.suppress(ValueError, OSError, AttributeError, TypeError):
                if file.writable():
                    file.flush()
                    self.note_written(file.name)
        found = {path: status for path in self._written if (status := _status_of(path)) is not None}
        self._written = set(found)
        return found

    def store(self, paths: dict[str, Status], room: int, put: Callable[[Any], str]) -> list[Listed]:
        """Copies the latest files that fit in `room`."""
        room, listed = max(room, _LEAST_ROOM_FOR_COPIES), []
        for path, status in sorted(paths.items(), key=lambda pair: -pair[1][1]):
            if self._digests.get(path, (None,))[0] != status:
                self._digests[path] = status, _core.hash_bytes(_contents_of(path))
            fits = status[0] <= room
            room -= status[0] * fits
            listed.append(
                Listed(self._name_of(path), status[0], self._digests[path][1], put(_contents_of(path)) if fits else "")
            )
        self._listed.update(paths)
        return listed

    def path_of(self, file: Listed) -> str:
        return os.path.join(self.folder, file.name)

    def is_as_listed(self, file: Listed) -> bool:
        status = _status_of(path := self.path_of(file))
        return status is not None and status[0] == file.size and _core.hash_bytes(_contents_of(path)) == file.digest

    def check(self, listed: Iterable[Listed], removed: list[str], moved_to: str | None) -> None:
        """`removed` are those that the earlier run deleted later. Its folder is `moved_to`, if its store has moved."""
        for file in listed:
            path, beside = self.path_of(file), os.path.join(moved_to or self.folder, file.name)
            if not os.path.exists(path) and not file.copy and os.path.isfile(beside):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.copyfile(beside, path)
            if not os.path.exists(path):
                if not (file.name in removed or _is_temporary(file.name) or (moved_to is not None and file.copy)):
                    raise ResumeError(f"the file {file.name} is missing, which that run wrote")
            elif not file.copy and not self.is_as_listed(file):
                raise ResumeError(f"the file {file.name} is no longer as that run wrote it")

    def take_back(self, events: Iterable[Event], is_others: Callable[[str], bool]) -> None:
        """Moves aside the files that the lost part of a run has made, since the code may look whether they exist."""
        for event in events:
            path = os.path.join(self.folder, event.name)
            if os.path.isfile(path) and not is_others(path):
                os.replace(path, path + _ASIDE)
                self._written -= {path, path + _ASIDE}
            self._set_aside.append(path + _ASIDE)

    def delete_what_was_set_aside(self) -> None:
        for path in self._set_aside:
            # Only a file that has been written again is of no more use.
            if os.path.exists(path.removesuffix(_ASIDE)):
                Path(path).unlink(missing_ok=True)

    def put_back(self, listed: Iterable[Listed], get: Callable[[str], Any], may_cut: Callable[[Listed], bool]) -> None:
        """A file that has grown is cut off only if `may_cut`, since others may have added to it."""
        for file in listed:
            self._written.add(path := self.path_of(file))
            self._listed.add(path)
            if not file.copy or self.is_as_listed(file):
                continue
            contents = memoryview(get(file.copy))
            if os.path.isfile(path) and _contents_of(path)[: file.size] == contents and not may_cut(file):
                continue
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "r+b" if os.path.exists(path) else "wb") as opened:
                opened.write(contents)
                opened.truncate()
            _move_writers_to_the_end(path)


def _move_writers_to_the_end(path: str) -> None:
    """The lines that ran again may have opened the file, to go on writing from its start."""
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            link = f"/proc/self/fd/{number}"
            if os.path.samefile(link, path) and os.lstat(link).st_mode & 0o200:
                os.lseek(int(number), 0, os.SEEK_END)
