"""Watches the signals that come to a rank from outside, such as a scheduler's."""

from __future__ import annotations

import _thread
import os
import signal
import time
from collections.abc import Callable

from .. import _core

_SAME_SIGNAL_WITHIN = 3
_TIME_FOR_OWN_COPY = 0.1


class Signals:
    """Notes when each signal came, and calls `on_termination` for a SIGTERM that would have ended the process."""

    def __init__(self, on_termination: Callable[[], None]) -> None:
        self._on_termination = on_termination
        self._seen_at: dict[int, float] = {}
        self._descriptor: int | None = None

    def watch(self) -> None:
        """On the main thread, before each cell, since a framework may have put SIGTERM's default back."""
        if self._descriptor is None:
            reading, self._descriptor = os.pipe()
            os.set_blocking(self._descriptor, False)
            signal.set_wakeup_fd(self._descriptor, warn_on_full_buffer=False)
            os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
            _thread.start_new_thread(self._read, (reading,))
        _core.catch_termination(self._descriptor)

    def _read(self, descriptor: int) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while numbers := os.read(descriptor, 64):
            self._seen_at |= dict.fromkeys(numbers, time.monotonic())
            if any(numbers):
                # The user's handler would otherwise wait for the end of a call that the main thread was just entering.
                _core.remind_of_signal()
            # `catch_termination` writes a zero for such a SIGTERM.
            if 0 in numbers:
                # A SIGTERM to every process reaches the agent too, whose order lets the ranks agree on a step.
                time.sleep(_TIME_FOR_OWN_COPY)
                self._on_termination()

    def repeat_unless_seen(self, number: int) -> None:
        """A scheduler may signal every process or only the agent, and the user's handler should run once."""
        if not self.has_just_come(number):
            signal.pthread_kill(_main_thread, number)

    def has_come_since(self, number: int, moment: float) -> bool:
        return self._seen_at.get(number, 0) > moment

    def has_just_come(self, number: int) -> bool:
        """Waits a moment, since a signal to every process reaches them one by one."""
        time.sleep(_TIME_FOR_OWN_COPY)
        return time.monotonic() <= self._seen_at.get(number, -_SAME_SIGNAL_WITHIN) + _SAME_SIGNAL_WITHIN


_main_thread = _thread.get_ident()
