"""Does some work on the main thread at a step that all ranks have agreed on."""

from __future__ import annotations

import threading
from collections.abc import Callable

from .. import frameworks, gpu_work

_WAIT_FOR_CHOICE = 2


class Landing:
    """The place is the start of the next forward pass, when the scheduler and the loop have dealt with the step too."""

    def __init__(self, count: Callable[[], int]) -> None:
        self._count = count
        self._step: int | None = None
        self._work: Callable[[], None] = lambda: None
        self._is_chosen = threading.Event()
        self._stop_watching: Callable[[], None] | None = None

    @property
    def is_near(self) -> bool:
        """Whether the step has been made, and only the place is still to come."""
        return self._stop_watching is not None

    def hold(self) -> int:
        """Returns the steps so far. The rank goes no further than the next, until one is chosen."""
        self._is_chosen.clear()
        self._step = 0
        return self._count()

    def choose(self, step: int, work: Callable[[], None]) -> None:
        self._work, self._step = work, step
        self._is_chosen.set()

    def call_off(self) -> None:
        self._step = None
        self._is_chosen.set()

    def is_due(self) -> bool:
        return (step := self._step) is not None and self._count() >= step

    def after_step(self) -> None:
        if self._step is not None and self.is_due() and not self.is_near:
            self._stop_watching = frameworks.load("optimizers").call_before_training_pass(self.arrive)

    def arrive(self) -> None:
        if gpu_work.is_capturing():
            return
        if self._stop_watching is not None:
            self._stop_watching()
            self._stop_watching = None
        if self.is_due() and not self._is_chosen.wait(_WAIT_FOR_CHOICE):
            self._step = None
        if self.is_due():
            self._step = None
            self._work()
