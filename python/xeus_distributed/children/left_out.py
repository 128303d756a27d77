"""The globals that code for a child reads and that could not be pickled."""

from __future__ import annotations

import sys

_reasons: dict[str, str] = {}


def note(name: str, reason: str) -> None:
    _reasons[name] = reason


def explain(error_text: str) -> str | None:
    """Why a child process had no such name, if `error_text` shows a NameError for a global that was left out."""
    for name, reason in list(_reasons.items()):
        # While this process has the name, the error can only be a child's.
        if name in vars(sys.modules["__main__"]) and f"NameError: name '{name}' is not defined" in error_text:
            return (
                f"`{name}` could not be sent to the child process: {reason}. "
                "Create it in the child, for example in the pool's initializer."
            )
    return None
