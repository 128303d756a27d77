"""Handlers of SIGINT that run even if the main thread was just about to block, and that forks do not keep."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import Any

from .. import _core
from .private_names import relied_on

_install_quickly: Any = signal.signal
# Every cell installs a handler, and `signal.signal` spends most of its time looking the old one up in an enum.
with relied_on("Python", "each cell starts a little later"):
    _install_quickly = signal._signal.signal  # type: ignore[attr-defined]


class _Handler:
    """Tells the core that Python has seen the interrupt, so that its reminders stop, and then calls `act`."""

    calls = 0

    def __init__(self, act: Callable[[], None]) -> None:
        self._act = act

    def __call__(self, *_: object) -> None:
        _core.interrupt_taken()
        _Handler.calls += 1
        self._act()


def count_so_far() -> int:
    return _Handler.calls


def handle_with(act: Callable[[], None]) -> Any:
    """Makes SIGINT call `act`, and returns the handler that was replaced."""
    return restore(_Handler(act))


def is_ours(handler: Any) -> bool:
    return isinstance(handler, _Handler)


def restore(handler: Any) -> Any:
    install = _install_quickly if callable(handler) else signal.signal
    before = install(signal.SIGINT, handler)
    if isinstance(handler, _Handler):
        _core.remind_of_interrupts()
    return before


def _after_fork() -> None:
    if is_ours(signal.getsignal(signal.SIGINT)):
        signal.signal(signal.SIGINT, signal.default_int_handler)


os.register_at_fork(after_in_child=_after_fork)
