"""Counts a cell's steps, and knows whether an optimizer is in the middle of one."""

from __future__ import annotations

import _thread
import signal
import sys
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ...common import interrupts
from ...common.private_names import relied_on
from .. import frameworks, link, messages
from .landing import Landing

_HANDLED_BETWEEN_STEPS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD)


class StepClock:
    """Counts and times a cell's steps, and puts signals' handlers off until an update is whole.

    A step is an optimizer's. Without an optimizer it is a backward pass that trains, or else a call of `report`.
    """

    def __init__(self) -> None:
        self.landing = Landing(lambda: self.count, _call_before_training_pass)
        self.count = 0
        self.skipped = 0
        """The steps that an earlier run has made, if the cell goes on from a resume point."""
        self.counts_optimizers = False
        self._counts_passes = False
        self.at_next_report: Callable[[], None] | None = None
        self._cell = 0
        self._main_thread = _thread.get_ident()
        self._last_at = self.longest_step = 0.0
        self._stepping: FrameType | None = None
        """The frame of the outermost `step` that has begun and not returned."""
        self._is_computing = False
        """Whether that step is in the first call of its closure, and so has changed nothing yet."""
        self._put_off: list[Callable[[], object]] = []

    def begin_cell(self, number: int) -> None:
        self._cell, self.count, self.counts_optimizers, self.longest_step, self._stepping = number, 0, False, 0.0, None
        self._counts_passes, self.at_next_report, self.skipped = False, None, 0
        self.landing.begin_cell()

    def before_update(self, frame: FrameType, note: Callable[[], None]) -> bool:
        """Returns False for an optimizer that steps inside another's step."""
        if self._stepping is not None and any(caller is self._stepping for caller, _ in traceback.walk_stack(frame)):
            return False
        if self.landing.is_near and self._is_on_main_thread():
            self.landing.arrive()
        if self._is_cells_own():
            note()
        self._stepping, self._is_computing = frame, False
        return True

    def computing(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a step's closure, whose first call counts as outside the update: Lightning runs both passes in it."""
        calls = 0

        def call(*arguments: Any, **options: Any) -> Any:
            nonlocal calls
            calls += 1
            self._is_computing = calls == 1
            self._run_what_was_put_off()
            result = closure(*arguments, **options)
            self._is_computing = False
            return result

        return call

    def after_update(self, optimizer: Any, frame: FrameType, note: Callable[[], None]) -> None:
        if frame is not self._stepping:
            return
        if self._is_cells_own():
            if not self.counts_optimizers:
                self.count, self.counts_optimizers = 0, True
                self._keep_handlers_out_of_steps()
            note()
            self._count_step()
            self.landing.after_update(optimizer)
        self._stepping = None
        self._run_what_was_put_off()

    def may_count_passes(self) -> bool:
        return self._stepping is None and self._is_cells_own()

    def before_pass(self) -> None:
        if self.landing.is_near and self._is_on_main_thread():
            self.landing.arrive()

    def count_passes(self, passes: int) -> None:
        self._counts_passes = True
        self._count_step()
        self.count = passes
        self.landing.after_step(0, is_last=True)

    def after_report(self) -> None:
        if not self._is_cells_own():
            return
        if not (self.counts_optimizers or self._counts_passes):
            self._count_step()
            if self.landing.is_due() and self._is_on_main_thread():
                self.landing.arrive()
        if (act := self.at_next_report) is not None and self._is_on_main_thread() and not self.has_half_step():
            self.at_next_report = None
            act()

    def _is_cells_own(self) -> bool:
        """The steps of a cell with `into=` do not count, since not every rank need make them."""
        return link.is_rank() and (cell := link.cell()).number == self._cell and cell.is_open

    def _is_on_main_thread(self) -> bool:
        return _thread.get_ident() == self._main_thread

    def _count_step(self) -> None:
        now = time.monotonic()
        if self.count:
            self.longest_step = max(now - self._last_at, 0.9 * self.longest_step)
        else:
            collectives = frameworks.loaded_collectives()
            link.send(messages.Training(self._cell, collectives is not None and collectives.has_peers()))
        self.count, self._last_at = self.count + 1, now

    def patience(self) -> float:
        """How many seconds two more steps may take, or 0 if none seem to be coming."""
        seconds = 1 + 3 * self.longest_step
        return seconds if self.count and time.monotonic() - self._last_at < seconds else 0

    def has_stalled(self, least_seconds: float) -> bool:
        return self.count > 0 and time.monotonic() - self._last_at > max(least_seconds, 10 * self.longest_step)

    def has_half_step(self) -> bool:
        """Whether an optimizer is changing its parameters, or an error has kept it from finishing."""
        return self._stepping is not None and not self._is_computing

    @relied_on("Python", "a save may hold half of an optimizer's step")
    def is_updating(self) -> bool:
        """Whether some thread is inside an optimizer's update right now."""
        stepping = self._stepping if self.has_half_step() else None
        frames = sys._current_frames().values() if stepping else ()
        return any(caller is stepping for frame in frames for caller, _ in traceback.walk_stack(frame))

    def between_steps(self, act: Callable[[], object]) -> None:
        """For a signal's handler: acts now, or else once the update that the signal came in is whole."""
        is_inside = self.has_half_step() and any(
            caller is self._stepping for caller, _ in traceback.walk_stack(sys._getframe())
        )
        if is_inside:
            self._put_off.append(act)
        else:
            act()

    def _run_what_was_put_off(self) -> None:
        while self._put_off and not self.has_half_step() and self._is_on_main_thread():
            self._put_off.pop(0)()

    def _keep_handlers_out_of_steps(self) -> None:
        """The user's own handlers may exit or raise, which must not leave half a step either."""
        if not self._is_on_main_thread():
            return
        for number in _HANDLED_BETWEEN_STEPS:
            handler = signal.getsignal(number)
            if callable(handler) and not interrupts.is_ours(handler) and not isinstance(handler, _BetweenSteps):
                signal.signal(number, _BetweenSteps(self, handler))


def _call_before_training_pass(act: Callable[[], None]) -> Callable[[], None]:
    stop: Callable[[], None] = frameworks.load("optimizers").call_before_training_pass(act)
    return stop


class _BetweenSteps:
    """Wraps a user's signal handler, so that it never runs in the middle of an optimizer's update."""

    def __init__(self, clock: StepClock, handler: Callable[..., Any]) -> None:
        self._clock, self.__wrapped__ = clock, handler

    def __call__(self, *arguments: Any) -> None:
        self._clock.between_steps(lambda: self.__wrapped__(*arguments))
