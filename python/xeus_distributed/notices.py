"""Lines of advice for the cell that is running, from code that may be in the notebook or in a rank."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator

_show: Callable[[str], object] | None = None
_said: set[str] = set()


def say(text: str) -> None:
    """Each text is shown once for a cell."""
    if text in _said:
        return
    _said.add(text)
    if _show is None:
        print(f"[distributed] {text}", file=sys.stderr)
    else:
        _show(text)


def send_to(show: Callable[[str], object] | None) -> None:
    """Called as a cell begins."""
    global _show
    _show = show
    _said.clear()


@contextlib.contextmanager
def sent_to(show: Callable[[str], object]) -> Iterator[None]:
    before = _show
    send_to(show)
    try:
        yield
    finally:
        send_to(before)
