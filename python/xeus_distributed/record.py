"""What is known of the last distributed cell."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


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


_last: Run | None = None


def last_run() -> Run | None:
    """The last distributed cell that started its ranks, whether it failed or not."""
    return _last


def remember(run: Run) -> None:
    global _last
    _last = run
