"""One map's finished batches on one node: in the run's folder, or in memory where that takes none."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import io
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from .. import _core
from ..common import notices
from .identity import NOTE
from .team import Team

_FEW_BYTES = 1 << 16
_SENT_AT_ONCE = 1 << 20


class Facts(NamedTuple):
    """What a record says of its batch. It is stored as a plain tuple."""

    start: int
    stop: int
    digests: bytes
    has_failed: bool
    drawn: tuple[str, ...] = ()
    """The names of the random generators that the rank had drawn from by then."""


def name_of(folder: Path) -> str:
    """The same for the copies of one map on all its nodes."""
    return f"{folder.parents[1].name}/maps/{folder.name.rpartition('.')[0]}"


class Journal:
    """Appends a rank's finished batches to a file, and passes them on to the other nodes.

    Each rank writes one file. A node's first rank also writes one for each rank of the other nodes.
    """

    def __init__(self, team: Team, number: int) -> None:
        self._team, self._name = team, f"{team.trial}.{number}.{team.attempt}.{team.node}"
        self._files: dict[str, io.FileIO] = {}
        self._lock: int | None = None
        self.is_stored = True
        """False once some batch is only in memory."""
        self.other_nodes: list[int] = []
        """The first rank of each other node."""

    @functools.cached_property
    def folder(self) -> Path:
        folder = Path(self._team.run_folder(), "maps", self._name)
        folder.parent.mkdir(0o700, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
        # The lock keeps another kernel that takes these batches over from deleting them. Not every file system has it.
        with contextlib.suppress(OSError):
            self._lock = os.open(folder, os.O_RDONLY)
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return folder

    @functools.cached_property
    def name(self) -> str:
        """Empty if the map has no folder."""
        try:
            return name_of(self.folder)
        except (OSError, _core.Refusal):
            return ""

    def add(self, pieces: list[Any], name: str = "") -> None:
        """Once this returns, the record outlives the process."""
        pieces = [b"".join(pieces)] if sum(map(len, pieces)) <= _FEW_BYTES else pieces
        for piece in filter(len, pieces):
            self._write(name or f"{self._team.rank}.batches", memoryview(piece))
            if self.other_nodes:
                for start in range(0, len(piece), _SENT_AT_ONCE):
                    self._team.pass_on(self.other_nodes, bytes(piece[start : start + _SENT_AT_ONCE]))

    def add_from(self, sender: int, content: bytes) -> None:
        self._write(f"{sender}.batches", memoryview(content))

    def _write(self, name: str, data: memoryview) -> None:
        try:
            if name not in self._files:
                path = self.folder / name
                self._files[name] = io.FileIO(path, "w+", opener=functools.partial(os.open, mode=0o600))
            while data:
                data = data[self._files[name].write(data) or 0 :]
        except (OSError, _core.Refusal) as error:
            self._move_to_memory(name, error)
            while data:
                data = data[self._files[name].write(data) or 0 :]

    def _move_to_memory(self, name: str, error: Exception) -> None:
        if self._team.stores():
            notices.say(f"the store takes no more of the map's batches ({error}), so the rest cannot be resumed")
        self.is_stored = False
        memory = _core.MemoryFile()
        in_memory = io.FileIO(memory.path, "r+")
        if (on_disk := self._files.get(name)) is not None:
            with on_disk, open(in_memory.fileno(), "wb", closefd=False) as whole_writes:
                on_disk.seek(0)
                shutil.copyfileobj(on_disk, whole_writes)
        self._files[name] = in_memory

    def paths(self) -> list[str]:
        """Paths to the journal's files. They work on this node until `close`, even if the folder is deleted."""
        return [f"/proc/{os.getpid()}/fd/{file.fileno()}" for file in list(self._files.values())]

    def rename(self, name: str, new_name: str) -> None:
        with contextlib.suppress(OSError, _core.Refusal):
            (self.folder / name).rename(self.folder / new_name)

    def write_note(self, text: str) -> None:
        with contextlib.suppress(OSError, _core.Refusal):
            (self.folder / f"{NOTE}.new").write_text(text)
            self.rename(f"{NOTE}.new", NOTE)

    def drop(self) -> None:
        if "folder" in vars(self):
            shutil.rmtree(self.folder, ignore_errors=True)

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        if self._lock is not None:
            # A forked child would hold the lock past the closing.
            with contextlib.suppress(OSError):
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            os.close(self._lock)
