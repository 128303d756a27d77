"""`xeus_distributed.report`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

record: Callable[[Any, dict[str, Any]], None] | None = None
"""Only a rank sets it."""
on_step: Callable[[], None] | None = None
"""Only a background job's rank sets it."""


def report(step: Any = None, **numbers: Any) -> None:
    """Adds the numbers to the cell's curves, and to `last_run().metrics`. Outside a rank it does nothing.

    It never waits for another rank, or for the GPU. A call also counts as a step at which a cell with `into=` can run.
    """
    if record is not None and numbers:
        record(step, numbers)
    if on_step is not None:
        on_step()
