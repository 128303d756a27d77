"""Threads that serve the front end between cells."""

from __future__ import annotations

import atexit
import os
import signal
import threading
from collections.abc import Callable

kernel_is_ending = threading.Event()
"""Set as the kernel ends. Each thread has to check it often."""
_threads: list[threading.Thread] = []
_pid = os.getpid()


def start(name: str, work: Callable[[], None]) -> None:
    def without_signals() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        work()

    thread = threading.Thread(target=without_signals, name=f"xeus-distributed {name}", daemon=True)
    # The debugger must not stop this thread with the notebook's own threads.
    vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
    _threads[:] = [*(earlier for earlier in _threads if earlier.is_alive()), thread]
    thread.start()


@atexit.register
def _stop() -> None:
    """A thread that came back from the core while Python was ending would crash the kernel."""
    if os.getpid() == _pid:
        kernel_is_ending.set()
        for thread in _threads:
            thread.join()
