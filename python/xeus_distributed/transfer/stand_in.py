"""What a rank gets in place of a value that could not be sent, where nobody can tell whether the cell will use it."""

from __future__ import annotations

from typing import Any, NoReturn


class StandIn:
    """Raises at any use, so that the cell never computes without the real value unawares."""

    __slots__ = ("_reason",)

    def __init__(self, reason: str) -> None:
        self._reason = reason

    def __reduce__(self) -> Any:
        return StandIn, (self._reason,)

    def __repr__(self) -> str:
        return f"<{self._reason}>"

    def __getattr__(self, name: str) -> NoReturn:
        # Libraries probe any object for their own hooks.
        raise (AttributeError if name.startswith("_") else RuntimeError)(self._reason)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(self._reason)

    __call__ = __bool__ = __iter__ = __next__ = __len__ = __contains__ = __getitem__ = __setitem__ = _refuse
    __enter__ = __exit__ = __str__ = __format__ = _refuse
