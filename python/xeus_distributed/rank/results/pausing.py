"""Keeps the main thread still while another thread saves what it has made."""

from __future__ import annotations

import _thread
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from ...common import place
from .. import link
from ..training.step_clock import StepClock

_PAUSE_SIGNAL = signal.SIGRTMIN + 2
_STUCK_SECONDS = 2
_WAIT_FOR_UPDATE = 20
_saving = threading.RLock()
_is_on_disk = threading.Event()
_clock_of_saver: list[int] = []
"""The id of the processor clock of the thread that last saved beside the cell."""


def install(clock: StepClock) -> None:
    signal.signal(_PAUSE_SIGNAL, lambda *_: clock.between_steps(_pause))


@contextlib.contextmanager
def main_thread_paused(clock: StepClock, still_working: Callable[[], None]) -> Iterator[None]:
    """For another thread. Pauses the main thread, which first finishes its optimizer's update unless it is stuck."""
    with _saving:
        _clock_of_saver[:] = [time.pthread_getcpuclockid(_thread.get_ident())]
        signal.pthread_kill(threading.main_thread().ident or 0, _PAUSE_SIGNAL)
        deadline = time.monotonic() + _WAIT_FOR_UPDATE
        while clock.is_updating() and time.monotonic() < deadline:
            still_working()
            time.sleep(0.005)
        yield


@contextlib.contextmanager
def only_save() -> Iterator[None]:
    """Makes the block the only save under way: it waits for other threads' saves, and keeps new ones out."""
    with _saving:
        yield


def undisturbed(work: Callable[[], None]) -> None:
    """Runs `work` on a thread of its own, since a signal's handler could raise in the middle of it on this one."""
    done, raised = threading.Event(), []

    def run() -> None:
        try:
            work()
        finally:
            done.set()

    _thread.start_new_thread(run, ())
    while not done.is_set():
        try:
            done.wait()
        except BaseException as error:
            raised.append(error)
    if raised:
        raise raised[0]


@contextlib.contextmanager
def needing_no_lock() -> Iterator[None]:
    """Marks a save's wait for the disk, so that `_pause` does not take it for a wait on the main thread's lock."""
    _is_on_disk.set()
    try:
        yield
    finally:
        _is_on_disk.clear()


def _pause() -> None:
    """Pauses the main thread during a save. If the save stands still, the thread runs on, since it may hold a lock."""
    used = _time_used_by_saver()
    while not _saving.acquire(timeout=_STUCK_SECONDS):
        if used == (used := _time_used_by_saver()) and not _is_on_disk.is_set():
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
