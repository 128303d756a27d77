"""Waits for a running cell on the kernel's main thread, passing it interrupts and answers."""

from __future__ import annotations

import getpass
import signal
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _core, record
from ..common.interrupts import handle_with, restore
from .front_end import relay
from .front_end.view import View

# An interrupt handled just before the wait does not end the wait, so this time bounds how late it is passed on.
_WAIT_SECONDS = 0.1
_WAIT_WITH_WIDGETS = 0.02

Held = TypeVar("Held")


def show(
    session: _core.Session,
    start: Callable[[], _core.RunningCell],
    view: View,
    hold: Callable[[_core.Outcome, _core.Job | None], Held],
    is_users: bool = True,
) -> Held:
    """Starts a cell, shows its output until it ends, and returns what `hold` makes of the outcome.

    No interrupt raises until `hold` has the outcome, so that a Stop cannot lose the results.
    """
    with Interrupts() as interrupts:
        cell = start()
        try:
            _follow(cell, view, interrupts)
        finally:
            held = hold(outcome := session.finish(cell, is_users), cell.run())
            metrics = cell.take_metrics()
            del cell
            if (debugger := getattr(view.shell, "rank_debugger", None)) is not None:
                debugger.end_cell()
        if is_users and ((ranks := record.ranks_of(outcome.tasks)) or metrics):
            record.remember(session.log_folder, ranks, metrics)
        return held


def _follow(cell: _core.RunningCell, view: View, interrupts: Interrupts) -> None:
    finished, queue = False, cell.front_end_queue()
    has_widgets = False
    while not finished:
        for _ in range(interrupts.take()):
            cell.interrupt()
        with view.despite_errors():
            has_widgets = relay.pass_on_widget_events(view.shell)
        outputs, finished = cell.wait(_WAIT_WITH_WIDGETS if has_widgets else _WAIT_SECONDS)
        if queue is not None:
            with view.despite_errors():
                relay.deliver(queue)
        view.show(outputs)
        for kind, text, detail, _ in outputs:
            if kind == "prompt":
                interrupts.ask(cell, text, detail == "password")
    view.finish()
    # The traceback of an ignored error may keep this frame alive. If the frame kept the cell, its ranks would stay too.
    del cell


class Interrupts:
    """Counts the interrupts in a `with` block in place of raising them, so that they can be passed to the ranks."""

    def __init__(self) -> None:
        self._count = 0
        self._taken = 0
        self._asking = False
        self._withdrawing = False
        self._before: Any = None

    def __enter__(self) -> Interrupts:
        if threading.current_thread() is threading.main_thread():
            self._before = handle_with(self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self._before is not None:
            restore(self._before)

    def _on_signal(self) -> None:
        if self._withdrawing:
            self._withdrawing = False
        else:
            self._count += 1
        if self._asking:
            self._asking = False
            raise KeyboardInterrupt

    def take(self) -> int:
        """The number of interrupts since the last call."""
        count = self._count
        new, self._taken = count - self._taken, count
        return new

    def ask(self, cell: _core.RunningCell, prompt: str, password: bool) -> None:
        """Asks for input, the one wait that an interrupt has to break. The rank gets the interrupt, not an answer."""
        if self._count or not cell.awaits_answer():
            return
        answered, withdrawn = threading.Event(), threading.Event()

        def withdraw_when_moot() -> None:
            """A timeout or another rank's error ends the rank that asked, and the cell should not go on waiting."""
            while not answered.wait(_WAIT_SECONDS):
                if self._before is not None and not cell.awaits_answer():
                    withdrawn.set()
                    self._withdrawing = True
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
                    return

        watcher = threading.Thread(target=withdraw_when_moot)
        watcher.start()
        try:
            try:
                self._asking = True
                answer = getpass.getpass(prompt) if password else input(prompt)
            finally:
                self._asking = False
            cell.answer(answer.encode(errors="replace"))
        except KeyboardInterrupt:
            self._count = max(self._count, int(not withdrawn.is_set()))
        except EOFError:
            cell.answer(b"\x04")
        except Exception:
            # A front end that takes no input raises NotImplementedError.
            cell.answer(None)
        finally:
            answered.set()
            watcher.join()
