"""Ways into a value, such as `trainer.args.token`, which can be stored and followed in another process."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Mapping
from types import FunctionType, MemberDescriptorType
from typing import Any

from .header import Path, Step


def parts_of(value: Any) -> Iterator[tuple[Step, Any]]:
    """The parts that have a name, each with the step to it. None of the value's code runs."""
    kind = type(value)
    if issubclass(kind, dict):
        yield from ((("item", key), item) for key, item in list(dict.items(value)) if type(key) in (str, int))
    for sequence in (list, tuple, collections.deque):
        if issubclass(kind, sequence):
            yield from ((("item", index), item) for index, item in enumerate(list(sequence.__iter__(value))))
    if kind is FunctionType:
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            # A variable of the closure may not have been assigned.
            with contextlib.suppress(ValueError):
                yield ("closure", name), cell.cell_contents
    for name, part in list(attributes_of(value).items()):
        yield ("attribute", name), part
    for name, slot in _slots_of(kind):
        with contextlib.suppress(AttributeError):
            yield ("attribute", name), slot.__get__(value)


def attributes_of(value: Any) -> Mapping[str, Any]:
    if issubclass(type(value), type):
        return vars(value)
    try:
        return object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}


def _slots_of(kind: type) -> list[tuple[str, Any]]:
    members = (member for cls in kind.__mro__ if cls is not FunctionType for member in vars(cls).items())
    return [(name, member) for name, member in members if type(member) is MemberDescriptorType]


def follow(values: Mapping[str, Any], path: Path) -> Any:
    """Raises LookupError where the path leads nowhere."""
    value = values[path[0]]
    for how, key in path[1]:
        if how == "item" and isinstance(value, dict) and key in value:
            value = dict.__getitem__(value, key)
        elif how == "item" and isinstance(value, list | tuple) and isinstance(key, int):
            value = value[key]
        else:
            value = dict(parts_of(value))[how, key]
    return value


def text_of(path: Path) -> str:
    words = [path[0]]
    for how, key in path[1]:
        if how == "item":
            words.append(f"[{key!r}]")
        elif how == "closure":
            words.append(f".<closure>.{key}")
        else:
            words.append(f".{key}")
    return "".join(words)
