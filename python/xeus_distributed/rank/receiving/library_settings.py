"""Sets the notebook's library state in a rank, without importing any library for it."""

from __future__ import annotations

import base64
import functools
import pickle
import sys
from typing import Any

from ...common.import_hooks import when_imported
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


def moved_generators(names: list[str], values: dict[str, Any]) -> str:
    if not names and "xeus_distributed.state.generators" not in sys.modules:
        return ""
    from ...state import generators

    states = generators.moved({name: values.get(name) for name in names})
    return base64.b64encode(pickle.dumps(states)).decode() if any(states) else ""
