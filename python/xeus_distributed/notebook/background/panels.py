"""Keeps the panels of this kernel's background jobs up to date, whatever cell is running."""

from __future__ import annotations

import contextlib
import time

from ... import _core
from ..front_end import threads
from ..front_end.view import View


def keep_updating(watch: _core.JobWatch, view: View) -> None:
    """Updates the view's panel, which has to be showing. Only updates are sent, and they reach no other cell."""
    threads.start("panel", lambda: _update(watch, view))


def _update(watch: _core.JobWatch, view: View) -> None:
    started, shown = time.monotonic(), None
    # The server keeps every update for a closed browser, so a long job's updates come less often.
    while not watch.has_ended() and not threads.kernel_is_ending.wait(
        min(0.25 + (time.monotonic() - started) / 200, 3)
    ):
        # The kernel may be out of descriptors for a while.
        with contextlib.suppress(_core.Refusal):
            if (panel := watch.refresh()) != shown:
                view.show(shown := panel)
