"""Hands the notebook what a failure, a Stop or a replacement would otherwise cost."""

from __future__ import annotations

import _thread
import signal
import threading
import time
from collections.abc import Mapping
from typing import Any

from ...common import notices, place
from ...common.cell_format import Description
from .. import link, messages
from . import gpu_work, packing

_PAUSE_SIGNAL = signal.SIGRTMIN + 2
_STUCK_SECONDS = 2
_saving = threading.RLock()
_clock_of_saver: list[int] = []
"""The processor-time clock of the thread that last saved beside the cell."""


class Saver:
    def __init__(self, cell: int, description: Description) -> None:
        self._cell, self._description = cell, description
        self._has_saved_results = False

    def save_results(self, values: Mapping[str, Any]) -> None:
        """Saves the results once, from whichever thread gets there first."""
        with _saving:
            if not self._has_saved_results:
                self._has_saved_results = True
                wanted = self._description["pull"] + self._description["gather"]
                self.save(values, [name for name in wanted if name in values], "failed")
            else:
                link.send(messages.Saved(self._cell))

    def save_while_it_runs(self, values: Mapping[str, Any], main_thread: int) -> None:
        """Saves from another thread, since the cell may be stuck. A running cell is paused, so that nothing changes."""
        with _saving:
            _clock_of_saver[:] = [time.pthread_getcpuclockid(_thread.get_ident())]
            signal.pthread_kill(main_thread, _PAUSE_SIGNAL)
            self.save_results(values)

    def save(self, values: Mapping[str, Any], names: list[str], reason: str) -> None:
        if names:
            self._report_progress()
            try:
                with gpu_work.beside_queued_work():
                    file = packing.save(values, names, self._description, reason, self._report_progress)
                link.hand_over(self._cell, file, is_save=True)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                link.notice(f"rank {place.rank} could not save {notices.quoted(names)} ({cause})")
        link.send(messages.Saved(self._cell))

    def _report_progress(self, *_: int) -> None:
        link.send(messages.Saving(self._cell))


def install() -> None:
    signal.signal(_PAUSE_SIGNAL, _pause)


def _pause(*_: object) -> None:
    """Pauses the main thread during a save. If the save stands still, the thread runs on, since it may hold a lock."""
    used = _time_used_by_saver()
    while not _saving.acquire(timeout=_STUCK_SECONDS):
        if used == (used := _time_used_by_saver()):
            link.notice(f"rank {place.rank} ran on for a moment while it was saved, so the save may mix two steps")
            _thread.start_new_thread(_pause_again, (_thread.get_ident(),))
            return
    _saving.release()


def _pause_again(main_thread: int) -> None:
    time.sleep(0.01)
    signal.pthread_kill(main_thread, _PAUSE_SIGNAL)


def _time_used_by_saver() -> int | None:
    try:
        return time.clock_gettime_ns(_clock_of_saver[0])
    except (IndexError, OSError):
        # The thread has ended.
        return None


def wait() -> None:
    """Waits until a save on another thread is complete."""
    with _saving:
        pass
