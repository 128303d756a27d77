"""Stops a background job, for the notebook and for the terminal."""

from __future__ import annotations

import sys
import time

from .. import _core
from ..common.stores import wait_for_saves

_EXPLAIN_AFTER = 2


def stop(job: _core.Job) -> str:
    """Stops the job, waits for its end, and returns how it ended. Each interrupt meanwhile is a further Stop."""
    if not job.is_running():
        # The ranks of a lost job outlive its supervisor until they have saved.
        wait_for_saves(_core.SaveFolder(job))
        return job.describe_end()
    job.ask_to_stop()
    for advice in ("Interrupt this to hurry them, and again to kill them.", "Interrupt this again to kill them."):
        try:
            if not _wait_for_end(job, _EXPLAIN_AFTER):
                print(f"Its ranks are handling the Stop, or saving. {advice}", file=sys.stderr)
                _wait_for_end(job, float("inf"))
            break
        except KeyboardInterrupt:
            job.ask_to_stop()
    _wait_for_end(job, float("inf"))
    return job.describe_end()


def _wait_for_end(job: _core.Job, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while (is_running := job.is_running()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not is_running
