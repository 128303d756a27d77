"""Keeps a standby rank out of the way of a cell that is still running.

A process may not undo `nice`, and the threads that its imports start would keep it for all of the next cell. So
the rank stays at normal priority, and waits between modules until a core is free.
"""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

_OUT_OF_MEMORY_SCORE = Path("/proc/self/oom_score_adj")
_WINDOW = 0.15
_own_score: str | None = None


class _Gate:
    """An import finder that finds nothing."""

    def __init__(self, busy_folder: str) -> None:
        self._busy_folder = busy_folder
        self._cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
        self._looked_at, self._spare_then = time.monotonic(), self._spare_seconds()
        self._may_run_until = 0.0

    def find_spec(self, *_: object) -> None:
        while time.monotonic() > self._may_run_until and os.path.isdir(self._busy_folder):
            if self._has_had_a_core():
                self._may_run_until = time.monotonic() + _WINDOW
            else:
                # Ranks wake at different times, or they would all take the one free core.
                time.sleep(_WINDOW * (1 + os.urandom(1)[0] / 255))

    def _has_had_a_core(self) -> bool:
        """Whether most of one core has been idle or ours since the last look."""
        now, spare = time.monotonic(), self._spare_seconds()
        seconds, gained = now - self._looked_at, spare - self._spare_then
        self._looked_at, self._spare_then = now, spare
        return seconds >= _WINDOW and gained > 0.8 * seconds

    def _spare_seconds(self) -> float:
        rows = map(str.split, Path("/proc/stat").read_text().splitlines())
        idle_ticks = sum(int(row[4]) + int(row[5]) for row in rows if row[0] in self._cores)
        return idle_ticks / os.sysconf("SC_CLK_TCK") + time.process_time()


@contextlib.contextmanager
def while_busy(busy_folder: str) -> Iterator[None]:
    """Gives way to the running job of `busy_folder`. Until `restore`, Linux ends this rank first if memory runs out."""
    global _own_score
    if not busy_folder:
        yield
        return
    with contextlib.suppress(OSError):
        _own_score = _OUT_OF_MEMORY_SCORE.read_text()
        _OUT_OF_MEMORY_SCORE.write_text("1000")
    sys.meta_path.insert(0, gate := _Gate(busy_folder))
    try:
        yield
    finally:
        sys.meta_path.remove(gate)


def restore() -> None:
    global _own_score
    if _own_score is not None:
        with contextlib.suppress(OSError):
            _OUT_OF_MEMORY_SCORE.write_text(_own_score)
        _own_score = None
