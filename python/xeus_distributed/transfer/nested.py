"""Code inside a value that calls cloudpickle itself, as a polars plan does for its functions.

cloudpickle would send such a function with copies of its globals, which the cell's own assignments never reach.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle

plain_reducer = cloudpickle.Pickler.reducer_override
_outer = threading.local()


@contextlib.contextmanager
def reduced_by(reduce: Callable[[Any], Any]) -> Iterator[None]:
    """On this thread, `reduce` is asked first about each object that any other cloudpickle meets."""
    before, _outer.reduce = getattr(_outer, "reduce", None), reduce
    try:
        yield
    finally:
        _outer.reduce = before


def _reducer_override(pickler: Any, value: Any) -> Any:
    reduce = getattr(_outer, "reduce", None)
    reduced = NotImplemented if reduce is None else reduce(value)
    return plain_reducer(pickler, value) if reduced is NotImplemented else reduced


cloudpickle.Pickler.reducer_override = _reducer_override
