"""Where versions of the user's files wait while they are out of use."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_NAME = ".superseded"
_LARGEST_ORIGINAL = 2 << 30


class Overwritten(NamedTuple):
    """What a file held until compiled code began it anew."""

    contents: bytes | None
    """None if it was too large to keep."""
    changed_at_ns: int


def label_of(work: str) -> str:
    """What tells a work's versions of a file from other works'."""
    return work[:8]


def copy_with_time(source: str | Path, target: str | Path) -> None:
    """Writes in place, which keeps the target's permissions, and whatever has it open."""
    status = os.stat(source)
    os.makedirs(os.path.dirname(target), exist_ok=True)
    shutil.copyfile(source, target)
    # Only the file's owner may set its time.
    with contextlib.suppress(PermissionError):
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


@contextlib.contextmanager
def _draft_of(place: Path) -> Iterator[Path]:
    """A version takes its place only once it is whole, since a session may be lost while it is written."""
    place.parent.mkdir(parents=True, exist_ok=True)
    yield (draft := place.with_name(f"{place.name}.{os.getpid()}"))
    draft.replace(place)


class Shelf:
    """A hidden folder in the notebook's, so that code which lists a folder of checkpoints finds only those.

    A file from elsewhere may be on a disk that outlasts the notebook's, so its shelf is beside its own folder.
    """

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def _root_for(self, path: Path) -> Path:
        if path.is_relative_to(self._folder):
            return self._folder
        return path.parent.parent if os.access(path.parent.parent, os.W_OK) else path.parent

    def place_of(self, path: str, original: str = "") -> Path:
        """Of the file's latest version, or else of the one that a piece of work found."""
        root = self._root_for(Path(path))
        return root / _NAME / (os.path.relpath(path, root) + (f".before-{original}" if original else ""))

    def put(self, path: str, keeps_file: bool = False) -> None:
        (place := self.place_of(path)).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copyfile if keeps_file else shutil.move)(path, place)

    def bring_back(self, path: str) -> None:
        """Does nothing if the file exists."""
        if not os.path.exists(path) and self.place_of(path).exists():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.move(self.place_of(path), path)

    def keep_original(self, path: str, original: str) -> None:
        """Copies a file that is about to be written for the first time, unless it would take much of the disk."""
        place, room = self.place_of(path, original), shutil.disk_usage(self._root_for(Path(path))).free // 4
        if not place.exists() and os.path.getsize(path) <= min(_LARGEST_ORIGINAL, room):
            with _draft_of(place) as draft:
                copy_with_time(path, draft)

    def keep_overwritten(self, path: str, original: str, before: Overwritten) -> None:
        if before.contents is not None and not (place := self.place_of(path, original)).exists():
            with _draft_of(place) as draft:
                draft.write_bytes(before.contents)
                os.utime(draft, ns=(before.changed_at_ns, before.changed_at_ns))

    def drop(self, path: str, originals: Iterable[str]) -> None:
        """Deletes those versions, of which the empty name is the latest, and the folders that are then empty."""
        for original in originals:
            self.place_of(path, original).unlink(missing_ok=True)
        for folder in self.place_of(path).parents:
            # A folder may hold other files' versions, or have gone already.
            with contextlib.suppress(OSError):
                folder.rmdir()
            if folder.name == _NAME:
                return
