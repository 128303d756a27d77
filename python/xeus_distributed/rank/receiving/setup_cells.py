"""The notebook's `setup=` cells in a rank, and values that a set-up or a module has a copy of already."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ...common.kinds import has_only_attributes
from ...transfer import rebuild, sent_generators, sources


def run(setups: list[dict[str, Any]], values: dict[str, Any], as_before: Callable[[str], Any]) -> None:
    """`as_before` gives the context in which modules are as they were when the notebook ran a set-up."""
    for setup in setups:
        source = sources.Source(*setup["source"])
        sources.remember(source)
        with warnings.catch_warnings(action="ignore"):
            code = compile(source.text, source.filename, "exec", setup["flags"], dont_inherit=True)
        # The set-up has already changed these values in the notebook, so its second run must not replace them.
        arrived = {name: values[name] for name in setup["reads"] if name in values}
        with as_before(source.filename):
            exec(code, values)
        values.update(arrived)
        for name, token in setup["classes"].items():
            if isinstance(values.get(name), type):
                rebuild.adopt_class(values[name], token)


def own_copy(place: tuple[str, str]) -> Any:
    """This rank's value of a module's attribute. `place` has the names of both."""
    module, name = place
    return getattr(import_module(module), name, None)


def merged(own: Any, arrived: Any) -> Any:
    """Gives `own` the contents of `arrived` where that is possible, since a library's code already refers to `own`."""
    kind = type(own)
    if own is arrived or kind is not type(arrived):
        return arrived
    if sent_generators.take_over(own, arrived):
        return own
    if issubclass(kind, list):
        own[:] = arrived
    elif issubclass(kind, dict | set) and kind.__module__ in ("builtins", "collections"):
        own.clear()
        own.update(arrived)
    elif has_only_attributes(kind):
        vars(own).clear()
        vars(own).update(vars(arrived))
    else:
        return arrived
    return own
