"""The filters of `warnings`, in the notebook's order, without importing the libraries whose categories they name."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from ..common.import_hooks import when_imported
from . import Entry

Filter = tuple[str, str | None, Any, str | None, int]
"""The action, the message, the category or its module and name, the module that warns, and the line."""

_wanted: list[Filter] = []
_applied: list[Any] = []
_awaited: set[str] = set()


def entries() -> Iterator[tuple[str, Entry]]:
    yield "the warning filters", Entry("warnings", _apply, (list(map(_describe, warnings.filters)),))


def _describe(warning_filter: Any) -> Filter:
    action, message, category, module, line = warning_filter
    is_own = not isinstance(category, type) or category.__module__ == "__main__"
    place = category if is_own else (category.__module__, category.__qualname__)
    # A plain text has to match the whole name.
    pattern = re.escape(module) + r"\Z" if isinstance(module, str) else module and module.pattern
    return action, message and message.pattern, place, pattern, line


def _apply(filters: list[Filter]) -> None:
    _wanted[:] = filters
    packages = {category[0].partition(".")[0] for _, _, category, _, _ in filters if _is_place(category)}
    # An import puts that library's filters first, where the notebook may have put its own ahead of them.
    for package in packages - sys.modules.keys() - _awaited:
        _awaited.add(package)
        when_imported(package, _arrange)
    _arrange(None)


def _is_place(category: Any) -> bool:
    return isinstance(category, tuple) and isinstance(category[0], str)


def _arrange(_module: Any) -> None:
    present = {_describe(entry): entry for entry in warnings.filters}
    block = list(filter(None, (present.get(described) or _compile(described) for described in _wanted)))
    others = [entry for entry in warnings.filters if entry not in block and entry not in _applied]
    _applied[:] = block
    warnings.filters[:] = [*others, *block]  # type: ignore[index]
    # An empty block tells `warnings` that what it has cached is out of date.
    with warnings.catch_warnings():
        pass


def _compile(described: Filter) -> Any:
    action, message, category, module, line = described
    if _is_place(category):
        category = getattr(sys.modules.get(category[0]), "__dict__", {}).get(category[1])
    if category is None:
        return None
    return action, message and re.compile(message, re.IGNORECASE), category, module and re.compile(module), line
