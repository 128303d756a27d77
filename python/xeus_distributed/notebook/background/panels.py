"""Keeps the panels of this kernel's background jobs up to date, whatever cell is running."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import threading
import time

from ... import _core
from ..view import View

_threads: list[threading.Thread] = []
_kernel_is_ending = threading.Event()
_pid = os.getpid()


def keep_updating(watch: _core.JobWatch, view: View) -> None:
    """The view's panel has to be showing. Only updates of it are sent, and they reach no other cell."""
    thread = threading.Thread(target=_update, args=(watch, view), name="xeus-distributed panel", daemon=True)
    _threads[:] = [*(one for one in _threads if one.is_alive()), thread]
    thread.start()


def _update(watch: _core.JobWatch, view: View) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    started, shown = time.monotonic(), None
    # The server keeps every update for a closed browser, so those of a long job come less often.
    while not watch.has_ended() and not _kernel_is_ending.wait(min(0.25 + (time.monotonic() - started) / 200, 3)):
        # The kernel may be out of descriptors for a while.
        with contextlib.suppress(_core.Refusal):
            if (panel := watch.refresh()) != shown:
                view.show(shown := panel)


@atexit.register
def _stop() -> None:
    """A thread that came back from the core while Python was ending would crash the kernel."""
    if os.getpid() == _pid:
        _kernel_is_ending.set()
        for thread in _threads:
            thread.join()
