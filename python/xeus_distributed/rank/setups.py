"""The notebook's `setup=` cells in a rank, and values that a set-up or a module has a copy of already."""

from __future__ import annotations

import warnings
from importlib import import_module
from typing import Any

from ..transfer import rebuild, sources


def run(setups: list[dict[str, Any]], values: dict[str, Any]) -> None:
    for setup in setups:
        source = sources.Source(*setup["source"])
        sources.remember(source)
        with warnings.catch_warnings(action="ignore"):
            code = compile(source.text, source.filename, "exec", setup["flags"], dont_inherit=True)
        # The set-up has already changed these values in the notebook, so its second run must not replace them.
        arrived = {name: values[name] for name in setup["reads"] if name in values}
        exec(code, values)
        values.update(arrived)
        for name, token in setup["classes"].items():
            if isinstance(values.get(name), type):
                rebuild.adopt_class(values[name], token)


def own_copy(place: tuple[str, str]) -> Any:
    """What this rank has at a module and an attribute."""
    module, name = place
    return getattr(import_module(module), name, None)


def merged(own: Any, arrived: Any) -> Any:
    """Gives `own` the contents of `arrived` where that is possible, since a library's code already refers to `own`."""
    kind = type(own)
    if own is arrived or kind is not type(arrived):
        return arrived
    if issubclass(kind, list):
        own[:] = arrived
    elif issubclass(kind, dict | set) and kind.__module__ in ("builtins", "collections"):
        own.clear()
        own.update(arrived)
    elif all(_is_written_in_python(base) for base in kind.__mro__[:-1]) and hasattr(own, "__dict__"):
        vars(own).clear()
        vars(own).update(vars(arrived))
    else:
        return arrived
    return own


def _is_written_in_python(cls: type) -> bool:
    """Then its instances keep everything in their dictionaries."""
    return cls.__basicsize__ <= _Plain.__basicsize__ and not cls.__itemsize__ and not vars(cls).get("__slots__")


class _Plain:
    pass
