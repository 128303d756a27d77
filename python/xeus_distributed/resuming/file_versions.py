"""One version of a user's file: how a point lists it, and how it is compared, masked and written back."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

from .. import _core
from ..common import notices

_LARGEST_SMALL_FILE = 256 << 20
_LONGEST_HEADER = 4096
_TICK_OF_FILE_TIMES = 0.01
_MOST_IN_ORDER = 200
"""`getctime` cannot be set, so its order costs a tick for each file. Files before the latest may get equal ones."""
_NOT_ZERO = re.compile(rb"[^\0]")

Status = tuple[int, int]
"""A file's size, and the time of its last change."""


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
    changed_at_ns: int
    link: str
    """The target, if the file is a symbolic link."""


def status_of(path: str) -> Status | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_size, status.st_mtime_ns) if os.path.isfile(path) else None


def contents_of(path: str) -> Any:
    return memoryview(_core.Mapping(path))


def digest_if_small(path: str) -> int:
    return _core.hash_bytes(contents_of(path)) if os.path.getsize(path) <= _LARGEST_SMALL_FILE else 0


def starts_as(path: str, file: Listed) -> bool:
    return os.path.isfile(path) and _core.hash_bytes(contents_of(path)[: file.size]) == file.digest


def write_copy(path: str, file: Listed, contents: Any) -> None:
    os.makedirs(os.path.dirname(os.path.realpath(path)), exist_ok=True)
    Path(path).write_bytes(contents)
    os.utime(path, ns=(file.changed_at_ns, file.changed_at_ns))


def touch_in_order(paths: list[list[str]]) -> None:
    """Gives each group of paths the present time, as if they had been written one group after the other.

    Code finds its latest checkpoint by `getmtime` or `getctime`, also among files that the lines above have just made.
    """
    for number, group in enumerate(paths):
        if len(paths) - number <= _MOST_IN_ORDER:
            time.sleep(_TICK_OF_FILE_TIMES)
        for path in group:
            # The file may be another user's.
            with contextlib.suppress(OSError):
                os.utime(path, ns=(now := time.time_ns(), now))
    time.sleep(2 * _TICK_OF_FILE_TIMES if paths else 0)


def _without_blank_rest(contents: Any) -> Any:
    """An array that a cell above has made anew is all zeros after its header."""
    return contents if _NOT_ZERO.search(contents, _LONGEST_HEADER) else bytes(contents[:_LONGEST_HEADER]).rstrip(b"\0")


def keep_edited_version(path: str, name: str, replacement: Any) -> None:
    """Copies a file that somebody else has changed, unless its replacement has all that it has."""
    contents, kept = contents_of(path), memoryview(replacement)
    if len(contents) <= len(kept) and kept[: len(filled := _without_blank_rest(contents))] == filled:
        return
    for ending in (f".edited{number or ''}" for number in itertools.count()):
        if not os.path.exists(path + ending):
            shutil.copyfile(path, path + ending)
            notices.say(f"resume=on: {name} has changed since that run, and is kept as {name}{ending}")
        if contents_of(path + ending) == contents_of(path):
            return


def masked(contents: Any, keys: set[str]) -> Any:
    patterns = [re.compile(re.escape(key.encode())) for key in keys]
    for pattern in patterns:
        if pattern.search(contents):
            contents = pattern.sub(lambda found: b"*" * len(found[0]), contents)
    return contents
