"""Guards for the private names of other packages, which any release may move. Each has a contract test."""

from __future__ import annotations

import contextlib
from typing import Any

from . import notices


class relied_on(contextlib.ContextDecorator):
    """If a name in the block is missing, the rest of the block is skipped, and one line says what will not work."""

    def __init__(self, package: str, consequence: str) -> None:
        self._package, self._consequence = package, consequence

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: Any, error: BaseException | None, _traceback: Any) -> bool:
        if not isinstance(error, AttributeError | ImportError):
            return False
        notices.say(f"this version of {self._package} has no `{error.name or error}`, so {self._consequence}")
        return True
