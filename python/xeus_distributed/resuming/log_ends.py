"""Where each log ended when a run last saw it. What follows that end was added by somebody else."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .. import _core
from .file_versions import Status
from .open_files import open_for_writing, position_in

_COMPARED_BYTES = 4096
_LOOKS_AFTER_OPENING = 2
"""A write follows its opening, maybe after one more look."""


class End(NamedTuple):
    size: int
    changed_at_ns: int
    digest: int
    """Of the last bytes, so that a long log costs no more than a short one."""


def _digest_before(path: str, size: int) -> int:
    # With O_APPEND, the core does not take the file for the cell's data.
    descriptor = os.open(path, os.O_RDONLY | os.O_APPEND)
    try:
        return _core.hash_bytes(os.pread(descriptor, min(size, _COMPARED_BYTES), max(0, size - _COMPARED_BYTES)))
    finally:
        os.close(descriptor)


def _record_of(run: _core.Job, name: str) -> Path:
    return Path(run.folder, f"log_end.{_core.hash_bytes(os.fsencode(name)):x}")


class LogEnds:
    """Keeps the ends of one rank's logs in its run's folder, and notices when another program makes one longer."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._noted: dict[str, Status] = {}
        self._descriptors: dict[str, list[int]] = {}
        self._looks = 0
        self._opened_at: dict[str, int] = {}
        """By path, the number of the look during which the cell last opened the log."""
        self._changing, self._changed_at = 0, 0

    def follow(self, name: str, path: str) -> None:
        self._opened_at[path], self._names[path] = self._looks, name

    def note_opening(self, path: str) -> None:
        if path in self._names:
            self._opened_at[path] = self._looks

    @contextlib.contextmanager
    def changing(self) -> Iterator[None]:
        """For our own changes to the user's files."""
        self._changing += 1
        try:
            yield
        finally:
            self._changed_at = self._looks
            self._changing -= 1

    def look(self, run: _core.Job) -> list[str]:
        """Returns the names of the logs that have grown without a write of the cell's."""
        self._looks, grown = self._looks + 1, []
        for path, name in self._names.copy().items():
            # The cell may have deleted the log.
            with contextlib.suppress(OSError):
                status, before = os.stat(path), self._noted.get(path)
                now, is_own = (status.st_size, status.st_mtime_ns), self._may_have_written(path, status)
                if now != before:
                    self._noted[path] = now
                    note_end(run, name, path, status)
                    if before is not None and before[0] < now[0] and not is_own:
                        grown.append(name)
        return grown

    def _may_have_written(self, path: str, status: os.stat_result) -> bool:
        """Looks for the log's descriptors only once after an opening, since that takes the GIL from the training."""
        looks_since_opening = self._looks - self._opened_at[path]
        if looks_since_opening == _LOOKS_AFTER_OPENING:
            target = os.path.realpath(path)
            self._descriptors[path] = [number for number, file in open_for_writing() if file == target]
        positions = {number: position_in(number, status) for number in self._descriptors.get(path, ())}
        self._descriptors[path] = [number for number, position in positions.items() if position is not None]
        if self._changing or min(looks_since_opening, self._looks - self._changed_at) <= _LOOKS_AFTER_OPENING:
            return True
        # A descriptor that has been closed since the last look may have written then.
        return any(position is None or position >= status.st_size for position in positions.values())


def note_end(run: _core.Job, name: str, path: str, status: os.stat_result) -> None:
    end = End(status.st_size, status.st_mtime_ns, _digest_before(path, status.st_size))
    # Ranks that share a log overwrite each other's record, which therefore has a fixed length.
    with open(os.open(_record_of(run, name), os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        file.write(" ".join(f"{number:20}" for number in end))


def end_as_left(runs: list[_core.Job], name: str, path: str) -> End | None:
    """As the latest of the runs that wrote the log left it. None if the log no longer starts with that."""
    for run in sorted(runs, key=lambda run: run.started_at(), reverse=True):
        if (record := _record_of(run, name)).exists():
            # The record may be torn, or the log gone.
            with contextlib.suppress(OSError, TypeError, ValueError):
                end = End(*map(int, record.read_text().split()))
                return end if _digest_before(path, end.size) == end.digest else None
            break
    return None


def cut_at(path: str, end: End) -> None:
    os.truncate(path, end.size)
    os.utime(path, ns=(end.changed_at_ns, end.changed_at_ns))
