"""Finds the variables that still refer to a value which the notebook has replaced, as an optimizer does to a model."""

from __future__ import annotations

import enum
import itertools
import time
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from ..common.kinds import instance_of
from .rebuild import main_namespace
from .references import reachable

_SEARCH_SECONDS = 0.5
_OBJECTS_PER_VALUE = 100_000
_CODE = (type, ModuleType, FunctionType, BuiltinFunctionType, CodeType, FrameType)


def still_holding(old: Any, new: Any, others: dict[str, Any]) -> list[str]:
    """The names in `others` that hold some state of `old` which `new` does not have."""
    deadline = time.monotonic() + _SEARCH_SECONDS
    kept = parts_of(new)
    replaced = {
        address for address, part in parts_of(old).items() if address not in kept and is_state(part, part is old)
    }
    return _holding_any(replaced, others, deadline)


def holding_it_or_its_parameters(old: Any, others: dict[str, Any]) -> list[str]:
    deadline = time.monotonic() + _SEARCH_SECONDS
    parts = {address for address, part in parts_of(old).items() if instance_of(part, "torch.nn.parameter", "Parameter")}
    if is_state(old, True) or instance_of(old, "numpy", "ndarray") or instance_of(old, "torch", "Tensor"):
        parts.add(id(old))
    return _holding_any(parts, others, deadline)


def _holding_any(addresses: set[int], values: dict[str, Any], deadline: float) -> list[str]:
    """Searches for a bounded time, so it can miss a holder."""
    return [
        name
        for name, value in values.items()
        if addresses and time.monotonic() < deadline and not addresses.isdisjoint(parts_of(value))
    ]


def name_holding(part: Any) -> str:
    """The global that is this object, or else the first that holds it."""
    values = {name: value for name, value in main_namespace().items() if not name.startswith("_")}
    itself = (name for name, value in values.items() if value is part)
    holding = (name for name, value in values.items() if id(part) in parts_of(value))
    return next(itertools.chain(itself, holding), "a value")


def is_state(part: Any, is_whole: bool) -> bool:
    """Whether sharing this part means sharing state. Unrelated values share much else, such as loggers or an index."""
    kind = type(part)
    return (
        (kind.__module__ == "__main__" and not issubclass(kind, enum.Enum | tuple))
        or instance_of(part, "torch.nn.parameter", "Parameter")
        or (is_whole and (kind in (list, dict, set) or instance_of(part, "torch.utils.data.dataset", "Dataset")))
    )


def parts_of(value: Any) -> dict[int, Any]:
    return reachable(value, lambda part: not issubclass(type(part), _CODE), _OBJECTS_PER_VALUE)
