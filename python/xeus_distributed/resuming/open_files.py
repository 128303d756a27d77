"""The files that this process has open, whoever opened them. Another thread may close one at any time."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Literal


def open_for_writing() -> Iterator[tuple[int, str]]:
    for number in os.listdir("/proc/self/fd"):
        # The listing has its own descriptor, which is closed by now.
        with contextlib.suppress(OSError):
            if os.lstat(link := f"/proc/self/fd/{number}").st_mode & stat.S_IWUSR and os.path.isfile(link):
                yield int(number), os.readlink(link)


def position_in(descriptor: int, file: os.stat_result) -> int | None:
    """None if the descriptor no longer leads to that file."""
    try:
        return os.lseek(descriptor, 0, os.SEEK_CUR) if os.path.samestat(os.fstat(descriptor), file) else None
    except OSError:
        return None


def can_read(descriptor: int) -> bool:
    try:
        return bool(os.lstat(f"/proc/self/fd/{descriptor}").st_mode & stat.S_IRUSR)
    except OSError:
        return False


def is_appending(descriptor: int) -> bool:
    try:
        return bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND)
    except OSError:
        return False


def has_lock(descriptor: int, kind: Literal["POSIX", "FLOCK"]) -> bool:
    """A POSIX lock is on a part of the file, and an FLOCK on all of it."""
    try:
        return kind in Path(f"/proc/self/fdinfo/{descriptor}").read_text()
    except OSError:
        return False


def move_writers_to_the_end(path: str) -> None:
    """The lines that ran again may have opened the file, to go on writing from its start."""
    for number, target in open_for_writing():
        if target == os.path.realpath(path):
            with contextlib.suppress(OSError):
                os.lseek(number, 0, os.SEEK_END)


def mapped_files() -> set[str]:
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    return {line[line.index("/") :] for line in lines if "/" in line}
