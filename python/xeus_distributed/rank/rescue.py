"""A rank that no supervisor looks after any more stops, saves and exits by itself."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from .. import _core
from . import link, messages
from .cell import Cell
from .signals import Signals
from .training.step_clock import StepClock

_TIME_TO_NOTICE = 3
"""How long a rank gets that does not seem to be handling its interrupt."""


class Rescue:
    """Stops the cell at a step, saves and exits, when the supervisor is gone or SIGTERM has come."""

    def __init__(
        self, clock: StepClock, signals: Signals, on_main_thread: Callable[[Callable[[], object]], None]
    ) -> None:
        self._clock, self._signals, self._on_main_thread = clock, signals, on_main_thread
        self._beginning = threading.Lock()
        self.has_begun = False
        self._is_terminated = False
        self._has_landed = threading.Event()

    def begin(self, cell: Cell | None, is_terminated: bool, has_agent: bool) -> None:
        """With an agent, the ranks of this node agree on a step. Without, SIGTERM has come to this rank alone."""
        patience = self._clock.patience() if cell is not None and not cell.stop.has_left_the_cell else 0
        with self._beginning:
            is_first, self.has_begun = not self.has_begun, True
        if has_agent:
            link.send(messages.StepsMade(0, self._clock.landing.hold(), int(1000 * patience)))
        if not is_first:
            return
        if cell is None:
            os._exit(0)
        self._cell, self._is_terminated = cell, is_terminated
        cell.is_in_rescue = True
        link.stop_waiting_for_answers()
        if not has_agent:
            self.land_at(0 if patience else -1)
        self._on_main_thread(self._after_cell)
        _thread.start_new_thread(self._stop_save_and_exit, (patience,))

    def land_at(self, step: int) -> None:
        if step < 0:
            self._clock.landing.call_off()
            self._has_landed.set()
        else:
            self._clock.landing.choose(step, self._land)

    def _land(self) -> None:
        if not self._is_terminated:
            self._has_landed.set()
            return self._cell.stop.wait_for_interrupt(_TIME_TO_NOTICE)
        # The user's handler has run by now. SIGKILL may not wait until the grace is over.
        self._cell.save_here()
        self._has_landed.set()
        if not self._has_own_handler():
            self._end()

    def _has_own_handler(self) -> bool:
        return signal.getsignal(signal.SIGTERM) != signal.SIG_DFL

    def _stop_save_and_exit(self, patience: float) -> None:
        cell, stop = self._cell, self._cell.stop
        cell.saver.promise()
        if self._is_terminated and self._has_own_handler():
            self._signals.repeat_unless_seen(signal.SIGTERM)
        elif self._has_own_handler() and self._signals.has_just_come(signal.SIGTERM):
            # At a shutdown the agent may see the kernel die first. An interrupt would cut the user's handler short.
            self._is_terminated = True
        deadline = time.monotonic() + patience
        while not self._has_landed.wait(0.02) and time.monotonic() < deadline and not stop.has_left_the_cell:
            pass
        if not self._is_terminated and not stop.has_left_the_cell:
            self._clock.landing.call_off()
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            stop.watch(threading.main_thread().ident or 0)
        began_at = time.monotonic()
        while (waited := time.monotonic() - began_at) < cell.grace and self._deserves_time(waited):
            time.sleep(0.02)
        # The process has to end even if the save fails, since no supervisor is left to end it.
        with contextlib.suppress(Exception):
            cell.save_now()
        self._end()

    def _deserves_time(self, waited: float) -> bool:
        stop = self._cell.stop
        if self._is_terminated:
            return self._has_own_handler() or stop.has_left_the_cell
        return waited < _TIME_TO_NOTICE or stop.is_handling or stop.is_over

    def _after_cell(self) -> None:
        self._cell.save_before_exit()
        self._end()

    def _end(self) -> NoReturn:
        self._cell.saver.wait()
        if self._is_terminated and not self._has_own_handler():
            _core.die_of(signal.SIGTERM)
        os._exit(self._cell.exit_code & 0xFF)
