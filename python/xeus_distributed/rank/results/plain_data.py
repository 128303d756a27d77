"""Tells values that are only data from objects that may belong to one rank, such as a loader."""

from __future__ import annotations

from typing import Any

from ...transfer.graph import Graph, classes_named, tensor_classes
from ...transfer.references import SCALARS


def is_numbers(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    return all(type(item) in SCALARS - {str, bytes} for item in items)


def is_plain(value: Any, cell_text: str) -> bool:
    """Containers of numbers, and of texts that the cell spells out, since any other may be a secret."""
    kinds = {list, tuple, dict, set, *tensor_classes(), *classes_named("numpy.ndarray"), *SCALARS} - {bytes}
    graph = Graph({"": value})
    has_only_those = all(type(part) in kinds for part in (value, *graph.instances((object,))))
    return has_only_those and all(text in cell_text for text in graph.texts())


def is_history(value: Any) -> bool:
    """Single numbers and texts in containers, such as each rank's own losses."""
    parts = (value, *Graph({"": value}).instances((object,)))
    numbers = (*tensor_classes(), *classes_named("numpy.generic"))
    others = (part for part in parts if type(part) not in SCALARS and not isinstance(part, list | tuple | dict))
    return all(issubclass(type(part), numbers) and not part.ndim for part in others)
