"""Sets the notebook's library state in a rank, without importing any library for it."""

from __future__ import annotations

import base64
import functools
import pickle
import sys
from typing import Any

from ...common.import_hooks import when_imported
from ...transfer import sent_generators
from .. import link


def apply(entries: list[tuple[str, str, bool, str]], early: bool) -> None:
    if entries:
        # A rank that is sent no state starts sooner without this import.
        from ...state import settings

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


def moved_generators() -> str:
    """The pickled states of the modules' generators that have moved, and of those in the values that were sent."""
    # That module is imported by the first seed that arrives.
    of_modules = sys.modules.get("xeus_distributed.state.generators")
    states = of_modules.moved() if of_modules else {}, sent_generators.moved()
    return base64.b64encode(pickle.dumps(states)).decode() if any(states) else ""
