"""What is known of the last distributed cell."""

from __future__ import annotations

import functools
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


_describe_last: Callable[[], Run] | None = None


def last() -> Run | None:
    return None if _describe_last is None else _describe_last()


def remember(log_folder: Callable[[], str], members: list[dict[str, Any]]) -> None:
    """`log_folder` makes the empty log files, so it is not called until someone asks."""
    global _describe_last
    ranks = [Rank(index, one["pid"], one["state"], one["duration"]) for index, one in enumerate(members)]
    _describe_last = functools.cache(lambda: Run(Path(log_folder()), ranks))
