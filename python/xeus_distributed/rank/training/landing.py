"""Does some work on the main thread at a step that all ranks have agreed on."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from .. import gpu_work

_WAIT_FOR_CHOICE = 2
Watch = Callable[[Callable[[], None]], Callable[[], None]]
"""Has a function called before each forward pass that records gradients. Returns what ends that."""


class Landing:
    """Runs a piece of work, such as an autosave, on the main thread once a chosen step has been made.

    The work runs at the start of the next forward pass, when the scheduler and the loop have dealt with the step too.
    """

    def __init__(self, count: Callable[[], int], watch: Watch) -> None:
        self._count, self._watch = count, watch
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._newest_optimizer = 0
        self._step: int | None = None
        self._work: Callable[[], None] = lambda: None
        self._is_chosen = threading.Event()
        self._taking = threading.Lock()
        self._stepped_since_due: set[int] = set()
        self._begun_since_due: set[int] = set()
        self._stop_watching: Callable[[], None] | None = None

    @property
    def is_near(self) -> bool:
        """Whether the step has been made, and only the next forward pass is still to come."""
        return self._stop_watching is not None

    def begin_cell(self) -> None:
        self._optimizers.clear()
        self.call_off()

    def hold(self) -> int:
        """Returns the steps so far. The rank goes no further than the next, until one is chosen."""
        self._is_chosen.clear()
        self._stepped_since_due, self._begun_since_due = set(), set()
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

    def is_waiting_to_do(self, work: Callable[[], None]) -> bool:
        return self._step is not None and self._is_chosen.is_set() and self._work is work

    def take_over(self, work: Callable[[], None]) -> bool:
        """For a step that is not coming. Returns whether the caller is now the one to do that work."""
        with self._taking:
            if is_waiting := self.is_waiting_to_do(work):
                self._step = None
            return is_waiting

    def after_update(self, optimizer: Any) -> None:
        if is_new := self._optimizers.get(id(optimizer)) is not optimizer:
            self._optimizers[id(optimizer)], self._newest_optimizer = optimizer, id(optimizer)
        if is_new and self._count() > 1:
            weights = (weight for group in optimizer.param_groups for weight in group["params"])
            self._after_first_step(id(next(weights, None)))
        else:
            self.after_step(id(optimizer), id(optimizer) == self._newest_optimizer)

    def after_step(self, optimizer: int, is_last: bool) -> None:
        """With several optimizers, the work is due after the last of them, or once one of them has stepped twice."""
        if self._step is None or not self.is_due() or self.is_near:
            return
        if is_last or optimizer in self._stepped_since_due:
            self._stop_watching = self._watch(self.arrive)
        self._stepped_since_due.add(optimizer)

    def _after_first_step(self, weight: int) -> None:
        """More new optimizers may follow in the same turn of the loop, unless each turn makes one for that weight."""
        if self.is_due():
            if weight in self._begun_since_due:
                self.after_step(0, is_last=True)
            self._begun_since_due.add(weight)
            self._stepped_since_due.clear()

    def arrive(self) -> None:
        if gpu_work.is_capturing():
            return
        if self._stop_watching is not None:
            self._stop_watching()
            self._stop_watching = None
        if self.is_due() and not self._is_chosen.wait(_WAIT_FOR_CHOICE):
            self._step = None
        if self.is_due() and self.take_over(work := self._work):
            work()
