"""The files that skipped code has written. A later run needs them as they were at the resume point."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import _core
from .file_history import Event, EventList, is_untouched
from .file_versions import (
    Listed,
    Status,
    contents_of,
    digest_if_small,
    masked,
    status_of,
)
from .open_files import has_lock, is_appending, open_for_writing
from .shelf import Overwritten, Shelf

LEAST_ROOM_FOR_COPIES = 256 << 20
_MOST_PREPARED = 100
_OF_THE_SYSTEM = ("/proc", "/sys", "/dev/null")
_listeners: list[Callable[[str, tuple[Any, ...]], None]] = []


class Made(NamedTuple):
    """The names of the folders that the cell had made by a point, and of the files that its first lines put there."""

    folders: list[str]
    prepared: list[str]
    cleared_away: dict[str, int]
    """Others' files and folders that it had deleted, each with the time."""


class Progress(NamedTuple):
    """How far the cell has come."""

    has_trained: Callable[[], bool]
    has_stopped: Callable[[], bool]


@functools.cache
def _watch() -> None:
    _core.watch_file_changes(lambda event, arguments: _listeners[-1](event, arguments) if _listeners else None)


def _is_inside(path: str, folder: str) -> bool:
    return Path(path).is_relative_to(folder)


class Files:
    """Follows the files that the cell's own thread writes and deletes, and copies them for a point."""

    def __init__(self, stores: list[str], progress: Progress, events: EventList, original: str) -> None:
        """`original` names this work's copies of the files that it overwrites."""
        self.folder, self._began_at = os.getcwd(), time.time()
        # The first call writes a file while it holds a lock, so it must not be made for that file's event.
        self._temporary_folder = tempfile.gettempdir()
        self._stores, self._progress, self.events, self._original = stores, progress, events, original
        self._shelf = Shelf(self.folder)
        self.before_overwriting: Callable[[], None] = lambda: None
        self.is_only_writer = False
        """Whether no other rank or trial may be using a database of the cell's."""
        self._new: set[str] = set()
        self._overwritten: set[str] = set()
        self._folders: set[str] = set()
        """Those that the cell has made."""
        self._found_folders: set[str] = set()
        """Those that were there before the cell, and that it has deleted or moved."""
        self._prepared: set[str] = set()
        """The files that it has made in them before its first step."""
        self._cleared_away: dict[str, int] = {}
        self._owner = os.getpid(), threading.get_ident()
        self._written: set[str] = set()
        self._announced: set[str] = set()
        """The files that Python has opened for writing, unlike those that compiled code keeps for itself."""
        self._listed: set[str] = set()
        self._digests: dict[str, tuple[Status, int]] = {}
        _watch()
        _listeners.append(self._on_event)

    def close(self) -> None:
        _listeners.remove(self._on_event)

    @contextlib.contextmanager
    def _unheard(self) -> Iterator[None]:
        """For our own changes to the user's files."""
        owner, self._owner = self._owner, (0, 0)
        try:
            with self.events.log_ends.changing():
                yield
        finally:
            self._owner = owner

    def _is_cells_thread(self) -> bool:
        return (os.getpid(), threading.get_ident()) == self._owner

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        # `rmtree` removes each file by its name in an open folder, and has announced the whole folder before.
        is_inside_tree = event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1)
        if not self._is_cells_thread() or is_inside_tree:
            return
        # An error here would be raised in the user's call.
        with contextlib.suppress(OSError, TypeError, _core.Refusal):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if event == "open":
                self.note_written(path, appends=bool(arguments[2] & os.O_APPEND))
                return
            if event == "sqlite3.connect":
                # The other names are those of a database in memory, and URIs.
                if os.fsdecode(arguments[0]).partition(":")[0] not in ("", "file"):
                    self._note_database(path)
                return
            if event == "os.mkdir":
                if arguments[2] in (None, -1):
                    self._note_folder(path)
                return
            if event == "os.rmdir":
                self._found_folders.update({path} - self._folders if os.path.isdir(path) else ())
                return
            if event in ("os.symlink", "os.link"):
                self.note_written(arguments[1])
                return
            inside = [written for written in self._written if written == path or written.startswith(path + os.sep)]
            for removed in self._listed.intersection(inside):
                self.events.add(Event(self._name_of(removed), "deleted"))
            if self.is_unwritten(path) and not self._is_temporary(name := self._name_of(path)):
                self.events.add(Event(name, "cleared away"))
                self._cleared_away[path] = time.time_ns()
                self._found_folders.update({folder for folder, _, _ in os.walk(path)} - self._folders)
            with self._unheard():
                self._before_removal(path, inside)
            if event == "os.rename":
                target = os.path.abspath(os.fsdecode(arguments[1]))
                for folder, _, _ in os.walk(path):
                    self._note_folder(target + folder.removeprefix(path))
                for moved in inside or [path]:
                    self.note_written(target + moved.removeprefix(path))

    def _note_database(self, path: str) -> None:
        """Unlike a download, a database of the first lines' is undone, or they would add their rows again."""
        if self.is_only_writer and not os.path.lexists(path) and self.is_unwritten(path) and self.is_users(path):
            self._written.add(path)
            self._note_made(path, appends=False)

    def _note_folder(self, path: str) -> None:
        is_users = self.is_unwritten(os.path.join(path, "file")) and not self._is_temporary(name := self._name_of(path))
        if is_users and not os.path.lexists(path):
            self._folders.add(path)
            self.events.add(Event(name, "emptied folder" if path in self._found_folders else "made folder"))
            if not self._progress.has_trained():
                self.events.add(Event(name, "prepared"))

    def note_written(self, path: Any, appends: bool = False, is_open: bool = False) -> None:
        """Follows a file that is about to be written, or that `is_open` already, and records how to undo that."""
        path = os.path.abspath(os.fsdecode(path))
        if appends and self.is_users(path):
            self._note_log(path)
        elif not is_open:
            self.events.log_ends.note_opening(path)
        if not self.is_unwritten(path):
            return
        self._written.add(path)
        if is_open or self._is_temporary(name := self._name_of(path)):
            return
        self._announced.add(path)
        if not os.path.exists(path):
            self._note_new(path, appends)
        elif os.path.isfile(path):
            with self._unheard():
                self.before_overwriting()
            size, digest = os.path.getsize(path), 0 if appends else digest_if_small(path)
            self.events.add(Event(name, "overwritten", appends, self._original, size=size, digest=digest))
            # Without room for the copy, the file is only not undone.
            with self._unheard(), contextlib.suppress(OSError):
                self._keep_before_overwriting(path)
            self._overwritten.add(path)

    def _note_new(self, path: str, appends: bool) -> None:
        # What the first lines make, as a download, is the same in every run and can stay.
        if appends or self._progress.has_trained():
            self._note_made(path, appends)
        elif os.path.dirname(path) in self._folders and len(self._prepared) < _MOST_PREPARED:
            self._prepared.add(path)
            self.events.add(Event(self._name_of(path), "prepared"))

    def _note_made(self, path: str, appends: bool) -> None:
        self._new.add(path)
        self.events.add(Event(self._name_of(path), "made", appends, is_partial=self._progress.has_stopped()))

    def note_rewritten(self, path: str, before: Overwritten | None) -> None:
        """Follows a file that compiled code has just begun anew, which raises no audit event."""
        if not (self._is_cells_thread() and self.is_unwritten(path)):
            return
        self._written.add(path)
        if before is None:
            self._note_new(path, appends=False)
        elif before.contents is not None:
            size, digest = len(before.contents), _core.hash_bytes(before.contents)
            self.events.add(Event(self._name_of(path), "overwritten", False, self._original, size=size, digest=digest))
            with self._unheard(), contextlib.suppress(OSError):
                self.before_overwriting()
                self._keep_overwritten(path, before)
            self._overwritten.add(path)

    def _keep_overwritten(self, path: str, before: Overwritten) -> None:
        self._shelf.keep_overwritten(path, self._original, before)

    def _note_log(self, path: str) -> None:
        self.events.follow_log(self._name_of(path), path)

    def _keep_before_overwriting(self, path: str) -> None:
        self._shelf.keep_original(path, self._original)

    def _before_removal(self, path: str, written: list[str]) -> None:
        """`written` are the cell's files that go with the file or folder."""

    def follow_open_logs(self) -> None:
        """A cell above may have opened the log, as `logging` does."""
        for number, path in open_for_writing():
            if number > 2 and _is_inside(path, self.folder) and is_appending(number):
                self.note_written(path, appends=True)

    def is_unwritten(self, path: str) -> bool:
        """Whether it is a path of the user's that the cell has not written. Libraries' caches are in hidden folders."""
        folders = Path(self._name_of(path)).parts[:-1]
        return not (
            path in self._written
            or any(folder.startswith(".") or folder == "__pycache__" for folder in folders)
            or any(_is_inside(path, excluded) for excluded in (*self._stores, *_OF_THE_SYSTEM))
        )

    def is_users(self, path: str) -> bool:
        return (path in self._written or self.is_unwritten(path)) and not self._is_temporary(self._name_of(path))

    def has_overwritten(self, path: str) -> bool:
        """Whether the cell has opened the existing file for writing."""
        return path in self._overwritten

    def _is_temporary(self, name: str) -> bool:
        return os.path.isabs(name) and _is_inside(name, self._temporary_folder)

    def _name_of(self, path: str) -> str:
        return os.path.relpath(path, self.folder) if _is_inside(path, self.folder) else path

    def flush(self, values: Iterable[Any]) -> None:
        """Flushes the files among the values. Those that the process has open count too, whoever opened them."""
        for file in values:
            if not issubclass(type(file), io.IOBase):
                continue
            # A file may be closed, or have no path.
            with contextlib.suppress(ValueError, OSError, AttributeError, TypeError):
                if file.writable():
                    file.flush()
                    self.note_written(file.name, is_open=True)
        for number, path in open_for_writing():
            if number > 2 and _is_inside(path, self.folder):
                self.note_written(path, is_open=True)

    def statuses(self, values: Iterable[Any]) -> dict[str, Status]:
        """Of the files that the cell has written. `np.memmap` also opens for writing what it only reads."""
        self.flush(values)
        found = {path: status for path in list(self._written) if (status := status_of(path)) is not None}
        self._written = set(found)
        # A database that is in use keeps its lock, and its journals beside it. Copies of them would not fit together.
        databases = tuple(path for number, path in open_for_writing() if has_lock(number, "POSIX"))
        journals = {path for path in found.keys() - self._announced if path.startswith(databases)}
        return {
            path: found[path]
            for path in found.keys() - {*databases, *journals}
            if path in self._listed or not is_untouched(path, self._began_at)
        }

    def store(self, paths: dict[str, Status], room: int, put: Callable[[Any], str], keys: set[str]) -> list[Listed]:
        """Copies the latest files that fit in `room`, without the `keys`. A trainer saves its `hub_token`."""
        room, listed = max(room, LEAST_ROOM_FOR_COPIES), []
        for path, status in sorted(paths.items(), key=lambda pair: -pair[1][1]):
            if self._digests.get(path, (None,))[0] != status:
                self._digests[path] = status, _core.hash_bytes(contents_of(path))
            fits = status[0] <= room
            if fits:
                room -= status[0]
            copy = put(masked(contents_of(path), keys)) if fits else ""
            digest, link = self._digests[path][1], os.readlink(path) if os.path.islink(path) else ""
            listed.append(Listed(self._name_of(path), status[0], digest, copy, path in self._new, status[1], link))
        self._listed.update(paths)
        if paths:
            self.events.show_life()
        return listed

    def names_of(self, paths: Iterable[str]) -> list[str]:
        return list(map(self._name_of, paths))

    def made_so_far(self) -> Made:
        folders, prepared = (self.names_of(filter(os.path.exists, paths)) for paths in (self._folders, self._prepared))
        gone = {self._name_of(path): at for path, at in self._cleared_away.items() if not os.path.exists(path)}
        return Made(folders, prepared, gone)
