"""Where the trials of a sweep wait for each other when `stop_after=` ends them."""

from __future__ import annotations

import contextlib
import fcntl
import os

from .. import _core

_STOPPED = "stopped trials"


def has_any_stopped(run: _core.Job) -> bool:
    return bool(run.words_in(_STOPPED))


class StopLine:
    """Keeps partial results out of a shared file until no trial will take another point, which would copy them.

    A trial holds a shared lock for as long as it trains. A store that has no locks lets each trial pass at once.
    """

    def __init__(self, run: _core.Job) -> None:
        self._run, self._lock = run, os.open(os.path.join(run.folder, _STOPPED), os.O_RDWR | os.O_CREAT, 0o600)
        self._set(fcntl.LOCK_SH)

    def _set(self, operation: int) -> None:
        with contextlib.suppress(OSError):
            fcntl.flock(self._lock, operation)

    def wait_for_others(self) -> None:
        self._run.add_word(_STOPPED, str(os.getpid()))
        for operation in (fcntl.LOCK_UN, fcntl.LOCK_EX, fcntl.LOCK_UN):
            self._set(operation)

    def close(self) -> None:
        # A loader's workers have copies of the descriptor, so closing it would not end the lock.
        self._set(fcntl.LOCK_UN)
        os.close(self._lock)
