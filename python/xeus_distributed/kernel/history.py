"""IPython's history: when it is written, and the content of replies about it, as JSON."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable
from typing import Any

from IPython import get_ipython

_WRITE_AFTER_SECONDS = 0.05


def write_a_little_later(manager: Any) -> None:
    """IPython's thread syncs its database as each cell begins, and would compete with ranks for the processor."""
    write = manager.writeout_cache

    def write_later(*connection: Any) -> None:
        # Only IPython's thread passes a connection. Any other caller is about to read the history, and must not wait.
        if connection and manager.input_hist_raw[-1].startswith("%%distributed"):
            time.sleep(_WRITE_AFTER_SECONDS)
        write(*connection)

    manager.writeout_cache = write_later


def tail(count: int, raw: bool, output: bool) -> str:
    return _reply(get_ipython().history_manager.get_tail(count, raw=raw, output=output, include_latest=True))


def between(session: int, start: int, stop: int, raw: bool, output: bool) -> str:
    store = get_ipython().history_manager
    # IPython calls the current session 0 in a range, and by its number everywhere else.
    entries = store.get_range(session, start, stop, raw=raw, output=output)
    return _reply((number or store.session_number, *rest) for number, *rest in entries)


def search(pattern: str, raw: bool, output: bool, count: int, unique: bool) -> str:
    return _reply(get_ipython().history_manager.search(pattern, raw=raw, output=output, n=count, unique=unique))


def _reply(entries: Iterable[Any]) -> str:
    return json.dumps({"status": "ok", "history": list(entries)})
