"""Holds off the garbage collector."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .. import _core

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def collection_paused() -> contextlib.AbstractContextManager[None]:
    """Pauses the collector for work that keeps all it makes: collections would walk through torch and free nothing."""
    # current_thread() would register a kernel's own thread with Python, and the debugger would then halt that thread.
    pauses = gc.isenabled() and threading.get_ident() == threading.main_thread().ident
    return _core.CollectionPause() if pauses else contextlib.nullcontext()


def without_collection(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with collection_paused():
            return function(*arguments, **options)

    return call
