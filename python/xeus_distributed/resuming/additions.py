"""The lines that others have added to a work's log since its last run. They wait aside while the log is undone."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from . import log_ends
from .file_history import FileHistory
from .open_files import move_writers_to_the_end
from .shelf import Shelf


class Additions:
    """They stay on the shelf until the work has finished, since a later run may go on from a point that lacks them."""

    def __init__(self, shelf: Shelf, work: str) -> None:
        self._shelf, self._work = shelf, work

    def _label(self, number: int) -> str:
        return f"{self._work}-added{number}"

    def _kept(self, path: str) -> list[Path]:
        places: Iterator[Path] = (self._shelf.place_of(path, self._label(number)) for number in itertools.count())
        return list(itertools.takewhile(Path.exists, places))

    def take_out(self, history: FileHistory, path: str) -> None:
        """Leaves the log as the work did, if others have done nothing but add to it."""
        if not history.may_have_changed_since(path) or (end := history.end_of_log(path)) is None:
            return
        with open(path, "rb") as log:
            log.seek(end.size)
            added = log.read()
        if added:
            place = self._shelf.place_of(path, self._label(len(self._kept(path))))
            place.parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(added)
        log_ends.cut_at(path, end)
        move_writers_to_the_end(path)

    def put_in(self, path: str) -> None:
        """Appends those that the log lacks."""
        for added in map(Path.read_bytes, self._kept(path)):
            if not os.path.exists(path) or b"\n" + added not in b"\n" + Path(path).read_bytes():
                os.makedirs(os.path.dirname(path), exist_ok=True)
                with open(path, "ab") as log:
                    log.write(added)
                move_writers_to_the_end(path)

    def drop(self, path: str) -> None:
        self._shelf.drop(path, map(self._label, range(len(self._kept(path)))))
