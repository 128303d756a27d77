"""Finds the state that a turn can change through a library's function or machinery, which are not saved themselves."""

from __future__ import annotations

from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any

from . import slots
from .kinds import MANY, Kind, Sorter
from .slots import Path


def state_behind(start: Any, path: Path, sorter: Sorter) -> Iterator[tuple[Any, Path]]:
    """The user's code and objects, as inside `@torch.no_grad()`, and what says by a `state_dict` that it has state."""
    if type(start) is BuiltinFunctionType:
        yield start.__self__, (path, ("field", "__self__"))
        return
    pending, passed = [(start, path)], {id(start)}
    for value, way in pending:
        parts = slots.of(value)
        for place, (step, part) in enumerate(parts.items()):
            if id(part) in passed or len(passed) > MANY:
                continue
            cls, kind, further = type(part), sorter.kind_of(part), (way, slots.in_path(step, place, len(parts)))
            is_users = kind is Kind.HOLDER and (issubclass(cls, type | FunctionType) or sorter.is_users_class(cls))
            if is_users or (kind is Kind.HOLDER and hasattr(cls, "state_dict")):
                yield part, further
            elif cls is FunctionType or (kind in (Kind.HOLDER, Kind.FROZEN) and _is_passable(part)):
                passed.add(id(part))
                pending.append((part, further))


def _is_passable(value: Any) -> bool:
    """No path can lead through a set, and a module's names are not the state of whatever holds them."""
    if type(value) in (dict, list, tuple):
        return len(value) < MANY and not (type(value) is dict and "__builtins__" in value)
    return not issubclass(type(value), set)
