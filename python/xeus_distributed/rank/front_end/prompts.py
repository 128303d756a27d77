"""input(), getpass() and so breakpoint() in a rank ask in the notebook."""

from __future__ import annotations

import builtins
import threading
from typing import Any

from ...common.import_hooks import when_imported
from .. import link, messages

_END_OF_INPUT = "\x04"
_asking = threading.Lock()
_open_requests: dict[int, int] = {}
"""The request of each open question, by the number of the cell that asks."""


def install() -> None:
    builtins.input = lambda prompt="": _ask(prompt, password=False)
    when_imported("getpass", _patch_getpass)


def withdraw(cell: int) -> None:
    """Ends the question of a thread that was still waiting when its cell ended."""
    if (request := _open_requests.pop(cell, None)) is not None:
        link.deliver(messages.Answer(request, _END_OF_INPUT))


def _patch_getpass(getpass: Any) -> None:
    getpass.getpass = lambda prompt="Password: ", stream=None, **_: _ask(prompt, password=True)


def _ask(prompt: object, password: bool) -> str:
    if not link.is_rank():
        raise EOFError("only a rank can ask for input, not its children")
    with _asking, link.new_request() as (request, answers):
        cell = link.cell()
        # The request is noted before the check, so that a cell which ends in between still withdraws the question.
        _open_requests[cell.number] = request
        if not cell.is_open:
            raise EOFError("a rank can ask for input only while a cell runs")
        link.send(messages.Question(cell.number, request, str(prompt), password))
        answer: str | None = answers.get().text
    if answer is None:
        raise RuntimeError("input() or breakpoint() was called, but this front end takes no input")
    if answer == _END_OF_INPUT:
        raise EOFError
    return answer
