"""`xeus_distributed.report`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

TakeReport = Callable[[Any, dict[str, Any]], None]

_record: TakeReport | None = None
_after_each: list[Callable[[], None]] = []


def report(step: Any = None, **numbers: Any) -> None:
    """Adds the numbers to the cell's curves, and to `last_run().metrics`. Outside a rank it does nothing.

    A call never waits for another rank, or for the GPU. A call also counts as a step at which a cell with `into=` can
    run.
    """
    record(step, numbers)
    for act in _after_each:
        act()


def record(step: Any, numbers: dict[str, Any]) -> None:
    """Like `report`, but counts as no step for `into=`. A framework's own logs use this."""
    if _record is not None and numbers:
        _record(step, numbers)


def record_with(take: TakeReport | None) -> None:
    global _record
    _record = take


def after_each_report(act: Callable[[], None]) -> None:
    _after_each.append(act)
