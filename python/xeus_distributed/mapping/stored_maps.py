"""The maps that the store has folders of."""

from __future__ import annotations

import array
import collections
import contextlib
import dataclasses
import fcntl
import functools
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from .. import _core
from . import records
from .identity import Note
from .journal import Facts, name_of


@dataclasses.dataclass
class StoredMap:
    """One node's copy of a map. Every node has all of the map's batches."""

    folder: Path
    number: int
    """The map's place among those of its cell, from 0."""
    written_at: int
    """The time of the latest batch, or 0 if there is none."""

    @functools.cached_property
    def note(self) -> Note | None:
        return Note.in_folder(self.folder)

    @property
    def name(self) -> str:
        return name_of(self.folder)

    @property
    def run(self) -> str:
        return self.folder.parents[1].name if self.note is None else self.note.run

    def good_records(self, checks: bool) -> list[records.PickledRecord]:
        stored: list[records.PickledRecord] = []
        for path in self.folder.glob("*.batches"):
            with contextlib.suppress(OSError, _core.Refusal):
                stored += records.read(os.fspath(path), checks)
        return sorted(
            (record for record in stored if not Facts(*record.facts).has_failed), key=lambda record: record.facts[0]
        )

    @functools.cached_property
    def items(self) -> collections.Counter[int]:
        """The digests of the items that have a result."""
        digests = b"".join(Facts(*record.facts).digests for record in self.good_records(checks=False))
        return collections.Counter(array.array("Q", digests))

    def is_claimed_by(self, cell: str) -> bool:
        return (self.folder / f"taken-by-{cell}").exists()

    def claim(self, cell: str) -> bool:
        """False if another map of that cell was first. Two equal trials must not both get one trial's draws."""
        try:
            (self.folder / f"taken-by-{cell}").touch(0o600, exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True


def all_in(stores: Iterable[str]) -> list[StoredMap]:
    by_name: dict[str, StoredMap] = {}
    for folder in (folder for store in stores for folder in sorted(Path(store).glob("*/maps/*.*.*.*"))):
        with contextlib.suppress(OSError, ValueError):
            times = [status.st_mtime_ns for status in map(os.stat, folder.glob("*.batches")) if status.st_size]
            if name_of(folder) not in by_name or not by_name[name_of(folder)].written_at:
                by_name[name_of(folder)] = StoredMap(folder, int(folder.name.split(".")[1]), max(times, default=0))
    return list(by_name.values())


def drop(stores: Iterable[str], name: str, keeps_note: bool) -> None:
    """Deletes the map's batches, unless it is still running. A note that stays tells its run's other maps apart."""
    for folder in (folder for store in stores for folder in Path(store).glob(f"{name}.*")):
        with contextlib.suppress(OSError), contextlib.ExitStack() as afterwards:
            afterwards.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            if _is_locked(descriptor):
                continue
            for path in folder.glob("*.batches"):
                path.unlink()
            if not keeps_note:
                shutil.rmtree(folder)


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
