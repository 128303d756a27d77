"""A line on a transfer's progress, once it has taken long enough to wonder about."""

from __future__ import annotations

import time
from collections.abc import Callable

from .. import _core

_QUIET_SECONDS = 2.0
_REDRAW_SECONDS = 0.2


class ProgressLine:
    """A progress callback that draws one line, and stays silent during a transfer's first seconds."""

    def __init__(self, verb: str, draw: Callable[[str], object]) -> None:
        """`draw` replaces the line, and removes it when given no text."""
        self._verb, self._draw = verb, draw
        self._due = time.monotonic() + _QUIET_SECONDS
        self._shown = False

    def __call__(self, done: int, total: int) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _REDRAW_SECONDS
            self._shown = True
            self._draw(f"{self._verb} data: {_core.format_bytes(done)} of {_core.format_bytes(total)}")

    def close(self) -> None:
        if self._shown:
            self._draw("")
