"""Holds off the garbage collector."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """For work that keeps all that it makes. Collections would free nothing, and each would walk through torch."""
    pauses = gc.isenabled() and threading.current_thread() is threading.main_thread()
    try:
        if pauses:
            gc.disable()
        yield
    finally:
        if pauses:
            gc.enable()
