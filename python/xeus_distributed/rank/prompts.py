"""input(), getpass() and so breakpoint() in a rank ask in the notebook."""

from __future__ import annotations

import builtins
import queue
import threading
from typing import Any

from ..import_hooks import when_imported
from . import link

answers: queue.SimpleQueue[str | None] = queue.SimpleQueue()
_asking = threading.Lock()


def install() -> None:
    builtins.input = lambda prompt="": _ask(prompt, password=False)
    when_imported("getpass", _patch_getpass)


def withdraw() -> None:
    """Ends the question of a thread that was still waiting when the cell ended."""
    if _asking.locked():
        answers.put("\x04")


def _patch_getpass(getpass: Any) -> None:
    getpass.getpass = lambda prompt="Password: ", stream=None, **_: _ask(prompt, password=True)


def _ask(prompt: object, password: bool) -> str:
    if not link.is_rank():
        raise EOFError("only a rank can ask for input, not its children")
    with _asking:
        if not link.is_in_cell():
            raise EOFError("a rank can ask for input only while a cell runs")
        # Answers to a question that an interrupt cut short.
        while not answers.empty():
            answers.get()
        link.report("input", prompt=str(prompt), password=password)
        answer = answers.get()
    if answer is None:
        raise RuntimeError("input() or breakpoint() was called, but this front end takes no input")
    if answer == "\x04":
        raise EOFError
    return answer
