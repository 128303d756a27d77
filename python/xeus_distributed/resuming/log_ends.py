"""Where each log ended when a run last saw it. What follows that end was added by somebody else."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import NamedTuple

from .. import _core

_COMPARED_BYTES = 4096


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
    """Keeps the ends of one rank's logs in its run's folder."""

    def __init__(self) -> None:
        self._paths: dict[str, str] = {}
        self._noted: dict[str, tuple[int, int]] = {}

    def follow(self, name: str, path: str) -> None:
        self._paths[name] = path

    def note(self, run: _core.Job) -> None:
        for name, path in self._paths.copy().items():
            # The cell may have deleted the log.
            with contextlib.suppress(OSError):
                status = os.stat(path)
                if self._noted.get(name) != (now := (status.st_size, status.st_mtime_ns)):
                    # Ranks that share a log overwrite each other's record, which therefore has a fixed length.
                    text = " ".join(f"{number:20}" for number in End(*now, _digest_before(path, status.st_size)))
                    with open(os.open(_record_of(run, name), os.O_WRONLY | os.O_CREAT, 0o600), "w") as record:
                        record.write(text)
                    self._noted[name] = now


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
