"""Subclasses of `list` and `dict` with their own way to add an item.

Pickle would fill one through that method, before it has its attributes. The method may then fail, refuse as a frozen
container does, or convert the items a second time.
"""

from __future__ import annotations

import copyreg
from typing import Any

_FILLING = {list: ("append", "extend"), dict: ("__setitem__",)}
_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


def reduce(value: Any) -> Any:
    kind: Any = type(value)
    if not issubclass(kind, list | dict) or kind in copyreg.dispatch_table:
        return NotImplemented
    base: Any = list if issubclass(kind, list) else dict
    if not _overrides(kind, base, _FILLING[base]) or _overrides(kind, base, _PICKLING):
        return NotImplemented
    make, arguments, state, _, _ = value.__reduce_ex__(5)
    slots = state[1] if type(state) is tuple else {}
    attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else None
    items = list.copy(value) if base is list else dict(dict.items(value))
    return make, arguments, (items, attributes, slots), None, None, _fill


def _overrides(kind: type, base: type, methods: tuple[str, ...]) -> bool:
    return any(getattr(kind, name, None) is not getattr(base, name, None) for name in methods)


def _fill(container: Any, state: tuple[Any, dict[str, Any] | None, dict[str, Any]]) -> None:
    items, attributes, slots = state
    base: Any = type(items)
    base.__init__(container, items)
    # The dictionary itself is assigned, since it may be the container, or one that instances share.
    if attributes is not None:
        object.__setattr__(container, "__dict__", attributes)
    for name, part in slots.items():
        object.__setattr__(container, name, part)
