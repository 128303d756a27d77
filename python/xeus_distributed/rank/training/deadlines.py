"""Asks for an autosave before this rank may be ended without a warning."""

from __future__ import annotations

import _thread
import os
import time

from .. import link, messages
from .step_clock import StepClock

_LEAST_STALL = 60
_LAST_TRY = 2
_SLOW_DISK = 100e6
"""Bytes a second."""


def watch(clock: StepClock, size: int, autosaves: bool) -> None:
    """For a cell at its first step, whose save takes about `size` bytes."""
    cell = link.cell()
    if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():
        _thread.start_new_thread(_before_end_of_job, (cell, int(end), 60 + size / _SLOW_DISK))
    if autosaves and os.environ.get("WORLD_SIZE", "1") != "1":
        _thread.start_new_thread(_at_each_stall, (cell, clock))


def _before_end_of_job(cell: link.CellLink, end: float, margin: float) -> None:
    """Slurm may kill all but the batch shell at once. Within the margin, each save comes halfway to the end."""
    while cell.is_open and (left := end - time.time()) > _LAST_TRY:
        due = end - (margin if left > 2 * margin else left / 2)
        while cell.is_open and time.time() < due:
            time.sleep(min(5, max(0, due - time.time())))
        if cell.is_open:
            link.send(messages.SaveSoon(cell.number))


def _at_each_stall(cell: link.CellLink, clock: StepClock) -> None:
    """NCCL's watchdog aborts a rank that waits for minutes, and no handler runs then."""
    asked_at_step, next_at = 0, 0.0
    while cell.is_open:
        if clock.count != asked_at_step and clock.has_stalled(_LEAST_STALL) and time.monotonic() > next_at:
            asked_at_step, next_at = clock.count, time.monotonic() + 5 * _LEAST_STALL
            link.send(messages.SaveSoon(cell.number))
        time.sleep(5)
