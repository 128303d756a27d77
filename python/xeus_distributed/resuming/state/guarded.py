"""Queues, futures and shared values have a lock, as a process's machinery does, but hold the training's data."""

from __future__ import annotations

import ctypes
import queue
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from concurrent import futures
from typing import Any

from ...common.kinds import instance_of, is_lock
from ...transfer import paths
from ..errors import CannotSave

CLASSES = (queue.Queue, futures.Future)
_LONGEST_WAIT = 30


def is_channel(value: Any) -> bool:
    """Whether the value is a queue that another thread serves. A later run's own thread serves that run's queue."""
    if not issubclass(type(value), queue.Queue):
        return False
    return any(part is value for held in _of_other_threads() for part in (held, *paths.attributes_of(held).values()))


def _of_other_threads() -> Iterator[Any]:
    for thread, innermost in sys._current_frames().items():
        for frame, _ in traceback.walk_stack(innermost) if thread != threading.get_ident() else ():
            yield from list(frame.f_locals.values())
            yield from map(frame.f_globals.get, frame.f_code.co_names)


def shared_bytes_of(value: Any) -> memoryview | None:
    """The memory of a `multiprocessing.Value` or `Array`, with or without its lock."""
    data = value.get_obj() if instance_of(value, "multiprocessing.sharedctypes", "SynchronizedBase") else value
    is_shared = instance_of(paths.attributes_of(data).get("_wrapper"), "multiprocessing.heap", "BufferWrapper")
    return memoryview((ctypes.c_char * ctypes.sizeof(data)).from_buffer(data)).cast("B") if is_shared else None


def wait_for_futures(values: Iterable[Any]) -> bool:
    """Returns whether any had yet to end. Raises `CannotSave`."""
    running = [value for value in values if issubclass(type(value), futures.Future) and not value.done()]
    if futures.wait(running, _LONGEST_WAIT).not_done:
        raise CannotSave(f"it holds a future that has not ended within {_LONGEST_WAIT} s")
    return bool(running)


def reduce(value: Any) -> Any:
    """The later run gives the object new locks."""
    if not issubclass(type(value), CLASSES) or is_channel(value):
        return NotImplemented
    attributes = vars(value).items()
    state = {name: part for name, part in attributes if not (is_lock(part) or type(part) is threading.Condition)}
    return _empty, (type(value),), state


def _empty(cls: Any) -> Any:
    value = cls.__new__(cls)
    next(base for base in CLASSES if issubclass(cls, base)).__init__(value)
    return value
