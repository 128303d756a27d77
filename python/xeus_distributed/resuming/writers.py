"""Finds the libraries' writers that keep a part of their file in memory, where no point can get at it."""

from __future__ import annotations

import codecs
import contextlib
import gc
import io
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from types import BuiltinMethodType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ..common.kinds import instance_of
from . import databases
from .errors import CannotSave
from .file_versions import Status, status_of
from .open_files import can_read, has_lock, mapped_files, open_for_writing
from .state import slots
from .state.kinds import MANY, Kind
from .state.walk import Found, Walk

_DEEPEST = 6
_SNIFFED_BYTES = 4096
_BUFFERS = (io.BufferedWriter, io.BufferedRandom)
_DEAD_ENDS = (type, ModuleType, FunctionType, MethodType, FrameType, logging.Logger)


class Held(NamedTuple):
    """How far the writers had come as a loop began."""

    locked: set[str]
    """The files that a library had taken for itself, as HDF5 does until it closes one."""
    statuses: dict[str, Status]
    in_memory: dict[int, int]
    """By its id, how much had gone into each buffer or database that has no file."""


def _raw_file_of(value: Any) -> io.FileIO | None:
    """Of a stream as `open` gives it for writing, which has no state but the bytes that a flush hands over."""
    # A stream may be closed or detached.
    with contextlib.suppress(ValueError):
        value = value.buffer if type(value) is io.TextIOWrapper else value
        value = value.raw if type(value) in _BUFFERS else value
        if type(value) is io.FileIO and value.writable():
            return value
    return None


def _takes_lines(value: Any) -> bool:
    if type(value) is io.TextIOWrapper:
        return _raw_file_of(value) is not None
    return issubclass(type(value), io.TextIOBase | codecs.StreamWriter | codecs.StreamReaderWriter)


def _may_hold_writer(value: Any) -> bool:
    if issubclass(type(value), _DEAD_ENDS) or _takes_lines(value) or type(value) is BuiltinMethodType:
        return False
    return type(value) not in (dict, list, tuple) or len(value) < MANY


def _opaque_objects(walk: Walk) -> Iterator[tuple[Found, list[Any]]]:
    """Each with all that is in it. One with a thread is left out: it is a logger, and writes a new file in each run."""
    for found in walk.found.values():
        if found.kind is Kind.FIXED and found.is_needed and _raw_file_of(found.value) is None:
            level = [found.value]
            parts = {id(found.value): found.value}
            for _ in range(_DEEPEST):
                level = [part for part in gc.get_referents(*filter(_may_hold_writer, level)) if id(part) not in parts]
                parts.update((id(part), part) for part in level)
                if len(parts) > MANY:
                    break
            if not any(issubclass(type(part), threading.Thread) for part in parts.values()):
                yield found, list(parts.values())


def _amount_in_memory(value: Any) -> int | None:
    if type(value) is io.BytesIO and not value.closed:
        return value.getbuffer().nbytes
    if instance_of(value, "sqlite3", "Connection"):
        # The connection may be closed, or another thread's.
        with contextlib.suppress(value.Error):
            cursor = value.cursor()
            cursor.row_factory = None
            return None if cursor.execute("pragma database_list").fetchall()[0][2] else int(value.total_changes)
    return None


def _may_be_binary_stream(path: str) -> bool:
    """SQLite writes by offsets, so its descriptor's position means nothing."""
    # With O_APPEND, the core does not take the file for the cell's data.
    with open(os.open(path, os.O_RDONLY | os.O_APPEND), "rb") as file:
        return b"\0" in (start := file.read(_SNIFFED_BYTES)) and not start.startswith(databases.HEADER)


class Writers:
    """Knows who holds each of the user's files that the process has open for writing."""

    def __init__(self, is_users: Callable[[str], bool]) -> None:
        self._is_users = is_users
        self._streams: dict[tuple[int, str], list[weakref.ref[Any]]] = {}

    def _open_files(self) -> list[tuple[int, str]]:
        return [(number, path) for number, path in open_for_writing() if number > 2 and self._is_users(path)]

    def streams(self) -> list[Any]:
        """Python's streams to those files, including one that only `sys.stdout` or a logger leads to."""
        files = self._open_files()
        known = {file: self._streams[file] for file in files if file in self._streams}
        self._streams = {file: refs for file, refs in known.items() if all(_raw_file_of(ref()) for ref in refs)}
        if unknown := {number: (number, path) for number, path in files if (number, path) not in self._streams}:
            self._streams.update((file, []) for file in unknown.values())
            kinds = {io.TextIOWrapper, io.FileIO, *_BUFFERS}
            for stream in [value for value in gc.get_objects() if type(value) in kinds]:
                if (raw := _raw_file_of(stream)) is not None and raw.fileno() in unknown:
                    self._streams[unknown[raw.fileno()]].append(weakref.ref(stream))
        return [ref() for refs in self._streams.values() for ref in refs]

    def _locked(self) -> set[str]:
        taken = (path for number, path in self._open_files() if can_read(number) and has_lock(number, "FLOCK"))
        return {path for path in taken if (status_of(path) or (0,))[0] > 0}

    def held(self, walk: Walk) -> Held:
        statuses = {path: status for _, path in self._open_files() if (status := status_of(path)) is not None}
        parts = (part for _, inside in _opaque_objects(walk) for part in inside)
        in_memory = {id(part): amount for part in parts if (amount := _amount_in_memory(part)) is not None}
        return Held(self._locked(), statuses, in_memory)

    def require_whole_files(self, before: Held, walk: Walk, counts: Callable[[Found], bool]) -> None:
        """Raises `CannotSave` for a writer whose own picture of its file would not fit the bytes of another run."""
        if locked := before.locked & self._locked():
            raise CannotSave(f"the file {os.path.relpath(min(locked))} stays open for writing")
        for found, parts in _opaque_objects(walk):
            for part in parts if counts(found) else ():
                if type(part) is io.FileIO and _raw_file_of(part) is not None:
                    raise CannotSave(f"`{slots.text_of(found.path)}` keeps its file open for writing")
                if id(part) in before.in_memory and _amount_in_memory(part) not in (None, before.in_memory[id(part)]):
                    raise CannotSave(f"`{slots.text_of(found.path)}` writes to memory that cannot be saved")

    def require_whole_compiled_files(self, before: Held) -> None:
        """Between two turns. Raises `CannotSave` if compiled code is in the middle of writing a file."""
        self.streams()
        compiled = [file for file, refs in self._streams.items() if not refs]
        # Those who only read a database write to its map too.
        mapped = mapped_files() if compiled else set()
        changed = [path for _, path in compiled if path not in mapped and _has_changed(path, before)]
        for number, path in compiled:
            if has_lock(number, "POSIX") and any(other.startswith(path) for other in changed):
                raise CannotSave(f"the database {os.path.relpath(path)} is in a transaction, or has a write-ahead log")
            # The file may have been deleted.
            with contextlib.suppress(OSError):
                is_stream = not can_read(number) or os.lseek(number, 0, os.SEEK_CUR) > 0 and path in changed
                if is_stream and _may_be_binary_stream(path):
                    raise CannotSave(f"the file {os.path.relpath(path)} stays open for writing")


def _has_changed(path: str, before: Held) -> bool:
    status = status_of(path)
    return status is not None and status[0] > 0 and status != before.statuses.get(path)
