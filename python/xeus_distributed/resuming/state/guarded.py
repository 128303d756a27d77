"""Queues, futures and shared values have a lock, as a process's machinery does, but hold the training's data."""

from __future__ import annotations

import ctypes
import pickle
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
    has_waited = False
    for value in values:
        if _is_running(value, seconds=0):
            has_waited = True
            if _is_running(value, _LONGEST_WAIT):
                raise CannotSave(f"it holds a future that has not ended within {_LONGEST_WAIT} s")
    return has_waited


def _is_pools_result(value: Any) -> bool:
    return instance_of(value, "multiprocessing.pool", "ApplyResult")


def _is_running(value: Any, seconds: float) -> bool:
    if _is_pools_result(value):
        value.wait(seconds)
        return not value.ready()
    return issubclass(type(value), futures.Future) and not (value.done() or futures.wait([value], seconds).done)


def reduce(value: Any) -> Any:
    """A later run makes new locks, so that a new object is saved even though it has one."""
    if issubclass(type(value), threading.Thread) or is_channel(value):
        raise pickle.PicklingError("a thread belongs to its process")
    if _is_pools_result(value) and value.ready():
        # The table of the pool's open jobs leads to its pipes.
        return object.__new__, (type(value),), vars(value) | {"_cache": None}
    if type(value) is threading.Condition:
        return threading.Condition, (vars(value)["_lock"],)
    if is_lock(value):
        return _new_lock, (type(value) is type(threading.RLock()),)
    return NotImplemented


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()
