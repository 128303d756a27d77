"""`xeus_distributed.report`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

on_report: Callable[[], None] | None = None
"""Only a rank sets it."""


def report(step: int | None = None, **numbers: Any) -> None:
    """Marks a step of a loop, at which a cell with `into=` may run. Outside a rank it does nothing."""
    if on_report is not None:
        on_report()
