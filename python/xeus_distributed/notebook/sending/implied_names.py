"""The notebook's names that a cell reaches without naming them."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

from ... import _core
from ...common.cell_format import PREDEFINED
from ...transfer import holders
from ...transfer.names import Usage
from ...transfer.scan import Scan
from ...transfer.stand_in import StandIn
from ..user_names import UserNames, is_result
from . import names_in_texts

_MOST_ITEMS = 100
_LONGEST_TEXT = 100_000


def of_cell(
    usage: Usage, options: _core.Options, values: UserNames, scans: dict[str, Scan], measure: Callable[[Any], Scan]
) -> Iterator[str]:
    """The cell's implied names. `scans` are for the names that the cell spells out."""
    findings = [found.findings for found in scans.values()]
    attributes = usage.attributes.union(*(found.attributes for found in findings))
    if "__subclasses__" in attributes:
        yield from (name for name in values if isinstance(values[name], type) and values[name].__module__ == "__main__")
    of_variables = {text for name in scans for text in _texts_in(values[name])}
    texts = usage.texts.union(of_variables, *(found.texts for found in findings))
    named = names_in_texts.find(texts, values, usage.stored)
    yield from (name for name in named if name not in PREDEFINED and not is_result(name))
    if not attributes.isdisjoint(("query", "eval")):
        # pandas reads the names in a text such as "x > @limit".
        yield from (name for text in of_variables for name in re.findall(r"@(\w+)", text))
    if starts := usage.computed.union(*(found.computed for found in findings)):
        yield from _names_starting_with(tuple(starts), values, measure)
    if options.pull or options.gather:
        yield from _linked_to_results(
            {*options.pull, *options.gather} - (usage.stored - scans.keys()), values, scans, measure
        )


def _texts_in(value: Any) -> list[str]:
    """The value if it is a text, or the texts in a short list or dictionary, as of queries."""
    parts = value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]
    if len(parts) > _MOST_ITEMS:
        return []
    return [part for part in parts if type(part) is str and len(part) < _LONGEST_TEXT]


def _names_starting_with(starts: tuple[str, ...], values: UserNames, measure: Callable[[Any], Scan]) -> Iterator[str]:
    """The names that the cell may compute. One that cannot be sent is replaced by a stand-in."""
    for name in [name for name in values if name.startswith(starts) and name not in PREDEFINED and not is_result(name)]:
        try:
            measure(values[name])
        except Exception as error:
            values.add(name, StandIn(f"the notebook's `{name}` could not be sent ({error}); create it inside the cell"))
        yield name


def _linked_to_results(
    results: set[str], values: UserNames, scans: dict[str, Scan], measure: Callable[[Any], Scan]
) -> Iterator[str]:
    """The results that share tensors with a sent value, and the names inside that value that do too.

    The cell may train a model that it reaches only through its optimizer, and both only through a tuple.
    """
    sent = {name: found.findings.storages for name, found in scans.items() if found.findings.storages}
    if not sent:
        return

    def storages_of(name: str) -> set[Any]:
        # The notebook may lack a result, or a value may not pickle. That must not refuse a cell that never reads it.
        with contextlib.suppress(Exception):
            return set(measure(values[name]).findings.storages)
        return set()

    for result in results:
        storages = storages_of(result)
        if holding := [values[name] for name in sent if storages & sent[name]]:
            yield result
            parts = holders.parts_of(holding)
            inside = [name for name in values if id(values[name]) in parts and not is_result(name)]
            yield from (name for name in inside if storages & storages_of(name))
