"""What is known of the last distributed cell."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Rank:
    rank: int
    pid: int
    state: str
    """One of done, failed, stopped, skipped (left out by `ranks=`) and waiting (a trial that never began)."""
    duration: float
    """In seconds."""


@dataclass(frozen=True)
class Run:
    log_dir: Path
    """Holds `rank-N.stdout` and `rank-N.stderr`."""
    ranks: list[Rank]


_last: Run | tuple[Callable[[], str], list[dict[str, Any]]] | None = None


def last() -> Run | None:
    global _last
    if isinstance(_last, tuple):
        log_folder, tasks = _last
        ranks = [Rank(index, one["pid"], one["state"], one["duration"]) for index, one in enumerate(tasks)]
        _last = Run(Path(log_folder()), ranks)
    return _last


def remember(log_folder: Callable[[], str], tasks: list[dict[str, Any]]) -> None:
    """`log_folder` makes the empty log files, so it is not called until someone asks."""
    global _last
    # The tasks' results are left out, since they would stay in memory.
    _last = log_folder, [{key: one[key] for key in ("pid", "state", "duration")} for one in tasks]
