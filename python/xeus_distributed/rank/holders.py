"""Finds the variables that still refer to a value which the notebook has replaced, as an optimizer does to a model."""

from __future__ import annotations

import gc
import time
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from ..transfer.survey import has_identity

_SEARCH_SECONDS = 0.5
_OBJECTS_PER_VALUE = 100_000
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, CodeType, FrameType)


def still_holding(old: Any, new: Any, others: dict[str, Any]) -> list[str]:
    """Searches for a bounded time, so it can miss a holder."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    replaced = _changeable_parts(old).keys() - _changeable_parts(new).keys()
    return [
        name
        for name, value in others.items()
        if replaced and time.monotonic() < deadline and not replaced.isdisjoint(_changeable_parts(value))
    ]


def _changeable_parts(value: Any) -> dict[int, Any]:
    """By id. It follows the garbage collector's references, so it runs none of the value's code."""
    seen: dict[int, Any] = {}
    level = [value]
    while level and len(seen) < _OBJECTS_PER_VALUE:
        fresh = {
            id(one): one
            for one in level[:_OBJECTS_PER_VALUE]
            if id(one) not in seen and not issubclass(type(one), _CODE)
        }
        seen |= fresh
        level = gc.get_referents(*fresh.values())
    return {at: one for at, one in seen.items() if type(one) in (list, dict) or has_identity(one)}
