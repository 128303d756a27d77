"""The files that skipped code has written. A later run needs them as they were at the resume point."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import re
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import _core
from ..common import notices
from ..common.kinds import instance_of
from .errors import ResumeError

Status = tuple[int, int]
"""A file's size, and the time of its last change."""
_LEAST_ROOM_FOR_COPIES = 256 << 20
_OF_THE_SYSTEM = ("/proc", "/sys", "/dev/null")
_COMPRESSED = (("gzip", "GzipFile"), ("bz2", "BZ2File"), ("lzma", "LZMAFile"))
_ASIDE, _EDITED = ".superseded", ".edited"
_LARGEST_TO_CUT = 64 << 20
_LATEST_SIGN_OF_LIFE = 30
_listeners: list[Callable[[str, tuple[Any, ...]], None]] = []


class Listed(NamedTuple):
    """A file that a loop has written, as it was at a resume point."""

    name: str
    """The path from the notebook's folder, if the file is inside it."""
    size: int
    digest: int
    copy: str
    """The name of the blob with its contents. It is empty if later files have taken all the room for copies."""
    is_new: bool
    """Whether the training has made the file."""


class Event(NamedTuple):
    """A line of a run's list of files, which also has those that came after its last point."""

    name: str
    is_new: bool
    """Otherwise the run has deleted the file, or has begun to append to it."""
    length: int | None = None
    """What an appended file had before."""
    is_others: bool = False
    """Whether the run has found that something else had changed the file, which no later run may then undo."""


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


def _masked(contents: Any, keys: set[str]) -> Any:
    patterns = [re.compile(re.escape(key.encode())) for key in keys]
    for pattern in patterns:
        if pattern.search(contents):
            contents = pattern.sub(lambda found: b"*" * len(found[0]), contents)
    return contents


def _is_inside(path: str, folder: str) -> bool:
    return Path(path).is_relative_to(folder)


def _is_temporary(name: str) -> bool:
    return os.path.isabs(name) and _is_inside(name, tempfile.gettempdir())


def events_of(runs: Iterable[_core.Job]) -> Iterator[tuple[Any, Event]]:
    """Each with the rank that wrote it, the earliest first. A run's last line may be torn."""
    for run in sorted(runs, key=lambda run: run.started_at()):
        for line in run.words_in("files"):
            if line.endswith("]"):
                writer, *fields = json.loads(line)
                yield writer, Event(*fields)


def first_lengths(events: Iterable[Event]) -> dict[str, int]:
    """By name, what each appended file had before the work began."""
    return {event.name: event.length for event in reversed(list(events)) if event.length is not None}


def set_aside_files_of(run: _core.Job) -> list[str]:
    """Undoes a run that began from partial results, whose files a later run must not take for finished ones."""
    events, files = [event for _, event in events_of([run])], Files([], lambda: False, lambda _: None)
    alive_at = last_sign_of_life([run])
    with contextlib.closing(files):
        made = sorted({event.name for event in events if event.is_new})
        files.cut_back(first_lengths(events), lambda path: os.path.getmtime(path) > alive_at)
        files.set_aside(made, lambda path: os.path.getmtime(path) > alive_at)
    return made


def last_sign_of_life(runs: Iterable[_core.Job]) -> float:
    """A file that has changed since then is somebody else's. A lost run lived a little longer than its folder shows."""
    return max(
        entry.stat().st_mtime + (_LATEST_SIGN_OF_LIFE if run.state() == "lost" else 0)
        for run in runs
        for entry in os.scandir(run.folder)
    )


def is_archive_being_written(value: Any) -> bool:
    """An open archive cannot be resumed: its writer's own state would not fit the bytes of another run."""
    if instance_of(value, "zipfile", "ZipFile") or instance_of(value, "tarfile", "TarFile"):
        return bool(value.mode != "r" and getattr(value, "fp", True) and not getattr(value, "closed", False))
    stream = value.buffer if type(value) is io.TextIOWrapper and not value.closed else value
    is_compressed = any(instance_of(stream, *name) for name in _COMPRESSED)
    return is_compressed and not stream.closed and bool(stream.writable())


class Files:
    """Follows the files that the cell's own thread writes and deletes, copies them for a point, and puts them back."""

    def __init__(self, stores: list[str], has_trained: Callable[[], bool], record: Callable[[Event], None]) -> None:
        self.folder = os.getcwd()
        self._stores, self._has_trained, self._record = stores, has_trained, record
        self._set_aside: set[str] = set()
        self._new: set[str] = set()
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
            # `rmtree` removes each file by its name in an open folder, and has announced the whole folder before.
            if event == "os.remove" and arguments[1] not in (None, -1):
                return None
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if path.endswith(_ASIDE) or (event == "os.rename" and str(arguments[1]).endswith(_ASIDE)):
                return None
            if event == "open":
                return self.note_written(path, appends=bool(arguments[2] & os.O_APPEND))
            inside = [written for written in self._written if written == path or written.startswith(path + os.sep)]
            for removed in self._listed.intersection(inside):
                self._record(Event(self._name_of(removed), False))
            for removed in self._set_aside.intersection(inside):
                Path(removed + _ASIDE).unlink(missing_ok=True)
            if event == "os.rename":
                target = os.path.abspath(os.fsdecode(arguments[1]))
                for moved in inside or [path]:
                    self.note_written(target + moved.removeprefix(path))

    def note_written(self, path: Any, appends: bool = False) -> None:
        """Follows the file, and records what a later run has to undo: an append, or a file made after training began.

        Files in hidden folders are left out, since libraries keep their caches there.
        """
        path = os.path.abspath(os.fsdecode(path))
        folders = Path(self._name_of(path)).parts[:-1]
        is_cache = any(folder.startswith(".") or folder == "__pycache__" for folder in folders)
        if (
            path in self._written
            or path.endswith((_ASIDE, _EDITED))
            or is_cache
            or any(_is_inside(path, excluded) for excluded in (*self._stores, *_OF_THE_SYSTEM))
        ):
            return
        self._written.add(path)
        if _is_temporary(name := self._name_of(path)):
            return
        if not os.path.exists(path) and (appends or self._has_trained()):
            self._new.add(path)
            self._record(Event(name, True))
        elif appends and (status := _status_of(path)) is not None:
            self._record(Event(name, False, status[0]))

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
                    self.note_written(file.name)
        for number, path in _open_for_writing():
            if number > 2 and _is_inside(path, self.folder):
                self.note_written(path)

    def statuses(self, values: Iterable[Any]) -> dict[str, Status]:
        self.flush(values)
        found = {path: status for path in self._written if (status := _status_of(path)) is not None}
        self._written = set(found)
        return found

    def store(self, paths: dict[str, Status], room: int, put: Callable[[Any], str], keys: set[str]) -> list[Listed]:
        """Copies the latest files that fit in `room`, without the `keys`. A trainer saves its `hub_token`."""
        room, listed = max(room, _LEAST_ROOM_FOR_COPIES), []
        for path, status in sorted(paths.items(), key=lambda pair: -pair[1][1]):
            if self._digests.get(path, (None,))[0] != status:
                self._digests[path] = status, _core.hash_bytes(_contents_of(path))
            fits = status[0] <= room
            if fits:
                room -= status[0]
            copy = put(_masked(_contents_of(path), keys)) if fits else ""
            listed.append(Listed(self._name_of(path), status[0], self._digests[path][1], copy, path in self._new))
        self._listed.update(paths)
        return listed

    def names_of(self, paths: Iterable[str]) -> list[str]:
        return list(map(self._name_of, paths))

    def path_of(self, file: Listed) -> str:
        return os.path.join(self.folder, file.name)

    def _starts_as_listed(self, file: Listed) -> bool:
        path = self.path_of(file)
        return os.path.isfile(path) and _core.hash_bytes(_contents_of(path)[: file.size]) == file.digest

    def check(self, listed: Iterable[Listed], removed: list[str], moved_to: str | None) -> None:
        """`removed` are those that the earlier run deleted later. Its folder is `moved_to`, if its store has moved."""
        for file in listed:
            path, beside = self.path_of(file), os.path.join(moved_to or self.folder, file.name)
            if not os.path.exists(path) and os.path.exists(path + _ASIDE):
                os.replace(path + _ASIDE, path)
            if not os.path.exists(path) and not file.copy and os.path.isfile(beside):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.copyfile(beside, path)
            if not os.path.exists(path):
                if not (file.name in removed or _is_temporary(file.name) or (moved_to is not None and file.copy)):
                    raise ResumeError(f"the file {file.name} is missing, which that run wrote")
            elif not file.copy and not self._starts_as_listed(file):
                raise ResumeError(f"the file {file.name} is no longer as that run wrote it")

    def set_aside(self, names: Iterable[str], is_others: Callable[[str], bool]) -> None:
        """Renames the files that loops have made until `put_back`, since the code may look whether they exist."""
        for path in (os.path.join(self.folder, name) for name in names):
            if os.path.isfile(path) and not is_others(path):
                os.replace(path, path + _ASIDE)
            self._set_aside.add(path)

    def cut_back(self, lengths: dict[str, int], is_others: Callable[[str], bool]) -> None:
        """Cuts appended files to their first lengths until `put_back`, since the cell's lines will append again."""
        for name, length in lengths.items():
            path = os.path.join(self.folder, name)
            status = _status_of(path)
            if status is not None and length < status[0] < _LARGEST_TO_CUT and not is_others(path):
                # A run that was lost before it came to its point has left the longer file aside.
                if (_status_of(path + _ASIDE) or (0, 0))[0] < status[0]:
                    shutil.copyfile(path, path + _ASIDE)
                os.truncate(path, length)
                _move_writers_to_the_end(path)
                self._set_aside.add(path)

    def keep_others_version(self, file: Listed) -> None:
        """For a file that something else has changed since the earlier run, and that a point may have to replace."""
        if file.copy and os.path.isfile(path := self.path_of(file)) and not self._starts_as_listed(file):
            shutil.copyfile(path, path + _EDITED)
            notices.say(f"resume=on: {file.name} has changed since that run, and is kept as {file.name}{_EDITED}")

    def _bring_back(self, path: str) -> None:
        if path in self._set_aside and os.path.exists(path + _ASIDE):
            os.replace(path + _ASIDE, path)

    def settle_what_was_set_aside(self, has_finished: bool) -> None:
        """Brings back each file that was not written again. If the cell has finished, deletes the others' copies."""
        for path in self._set_aside:
            if not os.path.exists(path):
                self._bring_back(path)
            elif has_finished:
                Path(path + _ASIDE).unlink(missing_ok=True)

    def put_back(self, listed: Iterable[Listed], get: Callable[[str], Any], may_cut: Callable[[Listed], bool]) -> None:
        """A file that has grown is cut off only if `may_cut`, since others may have added to it."""
        for file in listed:
            self._written.add(path := self.path_of(file))
            self._listed.add(path)
            if file.is_new:
                self._new.add(path)
            if not os.path.exists(path):
                self._bring_back(path)
            if not self._starts_as_listed(file):
                if file.copy:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    Path(path).write_bytes(get(file.copy))
                elif os.path.exists(path + _ASIDE):
                    shutil.copyfile(path + _ASIDE, path)
                _move_writers_to_the_end(path)
            if self._starts_as_listed(file) and os.path.getsize(path) > file.size and may_cut(file):
                os.truncate(path, file.size)
                _move_writers_to_the_end(path)

    def redirect_writers(self, renamed: dict[str, str]) -> None:
        """Points open files at the first run's, where the lines that ran again have opened them under new names."""
        for number, path in list(_open_for_writing()):
            for first in {path.replace(now, before) for now, before in renamed.items()} & self._listed - {path}:
                with open(first, "ab") as file:
                    os.dup2(file.fileno(), number, inheritable=False)


def _open_for_writing() -> Iterator[tuple[int, str]]:
    for number in os.listdir("/proc/self/fd"):
        # The listing has its own descriptor, which is closed by now.
        with contextlib.suppress(OSError):
            if os.lstat(link := f"/proc/self/fd/{number}").st_mode & stat.S_IWUSR and os.path.isfile(link):
                yield int(number), os.readlink(link)


def _move_writers_to_the_end(path: str) -> None:
    """The lines that ran again may have opened the file, to go on writing from its start."""
    for number, target in _open_for_writing():
        if target == os.path.realpath(path):
            os.lseek(number, 0, os.SEEK_END)
