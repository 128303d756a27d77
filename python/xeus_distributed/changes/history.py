"""The notebook's plain cells, read for evidence only once a distributed cell or an import needs it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from .evidence import Evidence
from .lookup import Scope
from .uses import Certainty, Chain, Reading, parse


@dataclass
class _Cell:
    text: str
    serial: int
    is_early: bool = False
    """Whether the cell ran before the extension was loaded."""
    stopped_at: int = sys.maxsize


class History:
    def __init__(self, namespace: dict[str, Any], transform: Callable[[str], str], earlier: Iterable[str]) -> None:
        """`transform` turns IPython's syntax into Python. The last of the `earlier` cells is still running."""
        self._namespace, self._transform = namespace, transform
        self._serials = itertools.count(1)
        self._unread = [_Cell(text, next(self._serials), True) for text in earlier]
        self._running = self._unread.pop() if self._unread else None
        self._aliases: dict[str, Chain] = {}

    def begin_cell(self, text: str) -> None:
        self.end_cell(None)
        self._running = _Cell(text, next(self._serials))

    def end_cell(self, error: BaseException | None) -> None:
        if (cell := self._running) is not None:
            if error is not None:
                cell.stopped_at = self._line_in(traceback.walk_tb(error.__traceback__))
            self._unread.append(cell)
        self._running = None

    def _line_in(self, frames: Iterable[tuple[FrameType, int]]) -> int:
        """The line that the cell's top level has reached."""
        lines = (line for one, line in frames if one.f_globals is self._namespace and one.f_code.co_name == "<module>")
        return next(lines, 0)

    def add_to(self, evidence: Evidence) -> None:
        """Adds the unread cells. The running cell counts as far as it has come, and is read again next time."""
        read = [(cell, self._read(cell, self._aliases, cell.stopped_at)) for cell in self._unread]
        self._unread = []
        if (running := self._running) is not None:
            line = self._line_in(reversed(list(traceback.walk_stack(inspect.currentframe()))))
            read.append((running, self._read(running, dict(self._aliases), line)))
        last_stored = {name: (cell.serial, line) for cell, one in read for name, line in one.stored_at.items()}

        def is_rebound(serial: int, name: str, line: int) -> bool:
            return last_stored.get(name, (0, 0)) > (serial, line)

        for cell, reading in read:
            since = functools.partial(is_rebound, cell.serial)
            evidence.add(reading, Scope(self._namespace), cell.serial, cell.is_early, since)

    def _read(self, cell: _Cell, aliases: dict[str, Chain], end: int) -> Reading:
        reading = Reading(aliases)
        # A mistyped cell can make IPython's transformer raise almost anything.
        with contextlib.suppress(Exception):
            reading.read_all(parse(self._transform(cell.text)).body)
        is_running = cell is self._running
        at_end = Certainty.POSSIBLE if is_running else Certainty.DEFINED
        reading.uses = [
            use._replace(certainty=min(use.certainty, at_end if use.line == end else Certainty.DEFINED))
            if use.line >= end
            else use
            for use in reading.uses
        ]
        return reading
