"""The content of history replies, as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from IPython import get_ipython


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
