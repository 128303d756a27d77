"""Takes a split cell's calls of `report`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from .. import _core
from ..rank.front_end.metrics import Outbox


class Curves:
    """Collects the numbers that a split cell reports, from any thread, until they are handed to the cell's view."""

    def __init__(self, host: _core.NotebookHost, refresh: Callable[[], None]) -> None:
        self._host, self._refresh, self._outbox = host, refresh, Outbox()
        self._owner = os.getpid(), threading.get_ident()
        self.has_numbers = False

    def record(self, step: Any, numbers: dict[str, Any]) -> None:
        self.has_numbers = True
        self._outbox.add(step, numbers)
        if self._owner == (os.getpid(), threading.get_ident()):
            self._refresh()

    def hand_over(self, waits: bool) -> None:
        while batches := self._outbox.take_batches(waits):
            for names, rows in batches.items():
                self._host.report(list(names), rows.tobytes())
