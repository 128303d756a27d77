"""Tells which files may end with the rank that has them, so that a value which lives in one comes back as a copy."""

from __future__ import annotations

import os
import re

_MADE_BY_TEMPFILE = re.compile(r"/tmp[a-z0-9_]{8}\b")
_of_sender: set[str] = set()


def note_as_senders(path: str) -> None:
    _of_sender.add(path)


def may_vanish(path: str) -> bool:
    import tempfile

    is_temporary = os.path.realpath(path).startswith(os.path.join(os.path.realpath(tempfile.gettempdir()), ""))
    is_temporary |= _MADE_BY_TEMPFILE.search(path) is not None
    return (is_temporary and path not in _of_sender) or not os.path.exists(path)
