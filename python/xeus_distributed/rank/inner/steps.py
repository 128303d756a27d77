"""Counts a background job's steps, and waits at the one where the supervisor wants to run a cell inside it."""

from __future__ import annotations

import _thread
import queue
import threading
from collections.abc import Callable

from ... import reporting
from ...common.import_hooks import when_imported
from .. import frameworks, link, messages

Work = Callable[[], None]


class Steps:
    """Counts the job's steps, and holds the main thread at the step that the supervisor asks for.

    The main thread makes the steps, and the listener's thread brings the orders.
    """

    def __init__(self, at_each_step: list[Work]) -> None:
        self._at_each_step = at_each_step
        self._position = 0, 0
        """Optimizer steps, and reports since the last step."""
        self._has_reported = False
        self._counting_thread: int | None = None
        self._order: messages.WaitAtStep | None = None
        self._work: queue.SimpleQueue[Work | None] | None = None
        """The queue of work for the main thread, which is set only while that thread waits."""
        self._lock = threading.Lock()

    def start_counting(self) -> None:
        self._counting_thread = _thread.get_ident()
        reporting.after_each_report(self._after_report)
        when_imported("torch.optim", lambda _: frameworks.load("optimizers").call_after_steps(self._after_step))

    def _after_step(self, is_nested: Callable[[], bool]) -> None:
        if _thread.get_ident() == self._counting_thread:
            self._position = self._position[0] + 1, 0
            for work in self._at_each_step:
                work()
            if self._order is not None and not is_nested():
                self._wait_if_asked()

    def _after_report(self) -> None:
        if _thread.get_ident() == self._counting_thread:
            self._position, self._has_reported = (self._position[0], self._position[1] + 1), True
            for work in self._at_each_step:
                work()
            if self._order is not None:
                self._wait_if_asked()

    def _wait_if_asked(self) -> None:
        if not link.is_rank():
            return
        waiting: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        try:
            with self._lock:
                if not self._has_come_far_enough():
                    return
                # The steps of a cell inside the job do not count, since not every rank need make them.
                self._work, self._counting_thread = waiting, None
                self._report_position()
            while work := waiting.get():
                work()
        finally:
            with self._lock:
                self._work, self._counting_thread = None, _thread.get_ident()

    def _has_come_far_enough(self) -> bool:
        return self._order is not None and self._position >= (self._order.steps, self._order.reports)

    def _report_position(self) -> None:
        if self._order is not None:
            link.send(messages.AtStep(self._order.request, *self._position, self._has_reported, self._work is not None))

    def obey(self, order: messages.WaitAtStep | messages.CarryOn) -> None:
        with self._lock:
            self._order = order if isinstance(order, messages.WaitAtStep) else None
            if self._work is not None and not self._has_come_far_enough():
                self._work.put(None)
                self._work = None
            self._report_position()

    def run_while_waiting(self, work: Work) -> bool:
        """Gives the work to the waiting main thread. Returns False if that thread is not waiting."""
        with self._lock:
            if self._work is not None:
                self._work.put(work)
            return self._work is not None
