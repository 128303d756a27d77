"""Sets the notebook's library state in a rank. Nothing is imported for it."""

from __future__ import annotations

import base64
import functools
import pickle
from typing import Any

from ..import_hooks import when_imported
from . import link


def apply(entries: list[tuple[str, str, bool, str]], early: bool) -> None:
    if entries:
        # A rank that is sent no state starts sooner without it.
        from ..state import settings

        settings.forget_readings()
    for name, module, is_early, data in entries:
        if is_early == early:
            when_imported(module, functools.partial(_apply, name, data))


def _apply(name: str, data: str, _module: Any) -> None:
    try:
        function, arguments = pickle.loads(base64.b64decode(data))
        function(*arguments)
    except Exception as error:
        link.notice(f"{name} could not be set in the ranks ({type(error).__name__}: {error})")


def announce(patches: list[tuple[str, str]]) -> None:
    """Says of each change that stayed in the notebook that it did, if this rank turns out to use that library."""
    for package, text in patches:
        when_imported(package, functools.partial(_say, text))


def _say(text: str, _module: Any) -> None:
    link.notice(text)
