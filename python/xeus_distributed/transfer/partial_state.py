"""Objects that look whole and hold only one rank's part. A rank notes them as they are made, and none is pickled."""

from __future__ import annotations

import pickle
import weakref
from typing import Any

_reasons: dict[int, str] = {}
"""By id, since every tensor of a parcel is looked up here."""


class PartialStateError(pickle.PicklingError):
    """The ranks' parts of a value cannot be joined. No other form of the value, such as its state dict, is whole."""


def note(value: Any, reason: str) -> None:
    if id(value) not in _reasons:
        forget: Any = weakref.finalize(value, _reasons.pop, id(value))
        # A rank may be asked to save after it has run its exit handlers.
        forget.atexit = False
    _reasons[id(value)] = reason


def is_anything_noted() -> bool:
    return bool(_reasons)


def reason_for(value: Any) -> str | None:
    return _reasons.get(id(value))


def refuse_if_noted(value: Any) -> None:
    if id(value) in _reasons:
        raise PartialStateError(_reasons[id(value)])
