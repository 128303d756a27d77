"""Values that are simple enough to write into a script."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from types import ModuleType
from typing import Any

_LONGEST_LITERAL = 500


def is_literal(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind in (list, tuple, set, dict):
        items = [*value, *value.values()] if kind is dict else value
        return (
            depth < 4
            and len(value) <= 50
            and all(is_literal(item, depth + 1) for item in items)
            and len(repr(value)) <= _LONGEST_LITERAL
        )
    if kind is float:
        return abs(value) < float("inf")
    if kind in (str, bytes):
        return len(value) <= _LONGEST_LITERAL
    return value is None or kind is bool or (kind is int and value.bit_length() <= 256)


def texts_in(literal: Any) -> Iterator[str]:
    if isinstance(literal, str | bytes):
        yield literal if isinstance(literal, str) else literal.decode(errors="replace")
    elif isinstance(literal, list | tuple | set | dict):
        for part in literal.items() if isinstance(literal, dict) else literal:
            yield from texts_in(part)


def containers(value: Any, depth: int = 0) -> Iterator[int]:
    """The ids of the small lists, sets and dictionaries near the top of a value."""
    if type(value) in (list, set, dict):
        yield id(value)
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    if not isinstance(value, ModuleType | type) and isinstance(getattr(value, "__dict__", None), dict):
        parts = vars(value).values()
    for part in itertools.islice(parts, 100 if depth < 3 else 0):
        yield from containers(part, depth + 1)
