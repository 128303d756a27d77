"""What is known of the last distributed cell."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .points import Batch, Points


@dataclass(frozen=True)
class Rank:
    """How one rank, or one trial of a sweep, fared in a cell."""

    rank: int
    pid: int
    state: str
    """The rank's state: done, failed, stopped, skipped (left out by `ranks=`) or waiting (a trial that never began)."""
    duration: float
    """The rank's time in the cell, in seconds."""


@dataclass(frozen=True)
class Run:
    """What `last_run()` returns: a cell's logs, its ranks, and the numbers that they reported."""

    log_dir: Path
    """The folder that holds `rank-N.stdout` and `rank-N.stderr`."""
    ranks: list[Rank]
    reported: list[Batch] = field(default_factory=list, repr=False, compare=False)
    shared: float | None = None
    """For a split cell, the part of its modules' arithmetic that was shared out, from 0 to 1."""

    @functools.cached_property
    def metrics(self) -> Points:
        """One dict for each call of `report`, with `rank`, `step` and its numbers. In a sweep, `rank` is the trial."""
        return Points(self.reported)


def ranks_of(tasks: Iterable[Any]) -> list[Rank]:
    return [Rank(index, task.pid, task.state, task.duration) for index, task in enumerate(tasks)]


_last: Run | tuple[Callable[[], str], list[Rank], list[Batch], float | None] | None = None


def last() -> Run | None:
    global _last
    if isinstance(_last, tuple):
        log_folder, ranks, reported, shared = _last
        _last = Run(Path(log_folder()), ranks, reported, shared)
    return _last


def remember(
    log_folder: Callable[[], str], ranks: list[Rank], reported: list[Batch], shared: float | None = None
) -> None:
    """`log_folder` makes the empty log files, so it is not called until someone asks."""
    global _last
    _last = log_folder, ranks, reported, shared
