"""Finds the part of a value that cannot be pickled."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

from .partial_state import PartialStateError
from .pickler import Discard, Pickler
from .rebuild import main_namespace

_SEARCH_SECONDS = 3


def describe(name: str, value: Any, error: Exception) -> str:
    """Names the part that fails, as in "`cfg.logger.lock` is of type lock (TypeError: cannot pickle ...)"."""
    path, seen = name, {id(value)}
    deadline = time.monotonic() + _SEARCH_SECONDS
    # Objects already on the path are skipped: a child that points back would fail for its parent's reason.
    while time.monotonic() < deadline and not isinstance(error, RecursionError):
        for step, part in _parts(value):
            is_due = id(part) not in seen and time.monotonic() < deadline
            if is_due and (found := _failure_of(part, seen, isinstance(error, PartialStateError))) is not None:
                path, value, error = path + step, part, found
                seen.add(id(part))
                break
        else:
            break
    return f"`{path}` is of type {type(value).__name__} ({type(error).__name__}: {error})"


class _Probe(Pickler):
    """A pickler that skips some objects, by id, to test whether the rest of a value can be pickled."""

    skipped: set[int]

    def persistent_id(self, value: Any) -> int | None:
        return 0 if id(value) in self.skipped else None


def _failure_of(value: Any, skipped: set[int], is_partial: bool) -> Exception | None:
    """The error from pickling the value without the `skipped` objects, or None if there is none.

    With `is_partial` the search is for partial state, which only the way to the notebook refuses. Other errors are
    not the cause then, and give None.
    """
    if isinstance(value, str | bytes | int | float | None):
        return None
    probe = _Probe(Discard(), lambda buffer: False, to_notebook=is_partial)
    probe.skipped = skipped
    try:
        probe.dump(value)
    except Exception as error:
        return error if isinstance(error, PartialStateError) or not is_partial else None
    return None


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    # The globals hold everything, and are not what failed to pickle.
    if value is main_namespace():
        return
    if isinstance(value, Mapping):
        yield from ((f"[{key!r:.60}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple | set | frozenset):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, FunctionType):
        yield ".__defaults__", value.__defaults__
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                yield f".<closure>.{variable}", cell.cell_contents
    elif isinstance(value, MethodType):
        yield ".__self__", value.__self__
    elif not isinstance(value, ModuleType):
        yield from _attributes(value)


def _attributes(value: Any) -> Iterator[tuple[str, Any]]:
    state: Any = getattr(value, "__dict__", {})
    if not isinstance(value, type):
        # Only what pickle sees counts, since a class may leave its own unpicklable parts out.
        # `__getstate__` may be the very thing that fails, and then the search goes on in `__dict__`.
        with contextlib.suppress(Exception):
            state = value.__getstate__()
    for attributes in state if isinstance(state, tuple) else (state,):
        if isinstance(attributes, Mapping):
            for key, item in attributes.items():
                # torch keeps a module's attributes in dictionaries of its own.
                if key == "_modules" and isinstance(item, Mapping):
                    yield from ((f".{inner}", module) for inner, module in item.items())
                elif key not in ("__dict__", "__weakref__", "_abc_impl"):
                    yield f".{key}", item
    if type(value).__module__ == "__main__":
        yield ".__class__", type(value)
