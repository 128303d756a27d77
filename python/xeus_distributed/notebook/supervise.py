"""Waits for a job on the kernel's main thread, passing it interrupts and answers."""

from __future__ import annotations

import getpass
import signal
import threading
from typing import Any

from .. import _core, record
from ..interrupts import handle_with, restore
from .view import View

# An interrupt that is handled just before the wait does not end it, so this bounds how late it is passed on.
_WAIT_SECONDS = 0.1


def run(session: _core.Session, request: _core.Request, view: View) -> dict[str, Any]:
    """Returns the core's outcome. Between start and finish an interrupt never raises, so nothing is left half done."""
    request.set_screen(view.notices, view.has_front_end)
    with _Interrupts() as interrupts:
        job = session.start(request)
        try:
            finished = False
            while not finished:
                for _ in range(interrupts.take()):
                    job.interrupt()
                events, finished = job.wait(_WAIT_SECONDS)
                view.show(events)
                for kind, text, detail, member in events:
                    if kind == "prompt":
                        interrupts.ask(job, member, text, detail == "password")
            view.finish()
        finally:
            outcome = session.finish(job)
            del job
        if outcome["members"]:
            record.remember(session.log_folder, outcome["members"])
        return outcome


class _Interrupts:
    def __init__(self) -> None:
        self._count = 0
        self._taken = 0
        self._asking = False
        self._withdrawing = False
        self._before: Any = None

    def __enter__(self) -> _Interrupts:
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
        count = self._count
        new, self._taken = count - self._taken, count
        return new

    def ask(self, job: _core.Job, member: int, prompt: str, password: bool) -> None:
        """The one wait that an interrupt has to break. The rank then gets that in place of an answer."""
        if self._count or not job.awaits_answer(member):
            return
        answered, withdrawn = threading.Event(), threading.Event()

        def withdraw_when_moot() -> None:
            """A timeout or another rank's error ends the rank that asked, and the cell should not go on waiting."""
            while not answered.wait(_WAIT_SECONDS):
                if self._before is not None and not job.awaits_answer(member):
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
            job.answer(member, answer.encode(errors="replace"))
        except KeyboardInterrupt:
            self._count = max(self._count, int(not withdrawn.is_set()))
        except EOFError:
            job.answer(member, b"\x04")
        except NotImplementedError:
            job.answer(member, None)
        finally:
            answered.set()
            watcher.join()
