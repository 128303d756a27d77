"""Results that are written as `name=expression` or as an attribute."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Mapping
from typing import Any

from ...common.cell_format import Description


def evaluate(cell: Description, values: dict[str, Any]) -> dict[str, Any]:
    """Every rank evaluates them, since an expression such as `weight.full_tensor()` needs its peers."""
    found = {}
    for name, text in cell["expressions"].items():
        option = "pull" if name in cell["pull"] else "gather"
        found[name] = eval(compile(text, f"{option}={name}={text}", "eval", dont_inherit=True), values)
    return found


def with_attributes(cell: Description, values: Mapping[str, Any]) -> Mapping[str, Any]:
    """For a save. Attributes are read, and no other expression is run in a cell that was cut short."""
    found = {}
    for name, text in cell["expressions"].items():
        if path := re.fullmatch(r"(\w+)\.([\w.]+)", text):
            # The cell may have ended before it made the object or the attribute, and the rest is still worth saving.
            with contextlib.suppress(Exception):
                found[name] = operator.attrgetter(path[2])(values[path[1]])
    return {**values, **found} if found else values
