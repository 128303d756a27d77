"""Holds off the garbage collector."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Pauses the collector for work that keeps all it makes: collections would walk through torch and free nothing."""
    # current_thread() would register a kernel's own thread with Python, and the debugger would then halt that thread.
    pauses = gc.isenabled() and threading.get_ident() == threading.main_thread().ident
    try:
        if pauses:
            gc.disable()
        yield
    finally:
        if pauses:
            gc.enable()
