"""`profile=`: runs the cell under torch's profiler."""

from __future__ import annotations

import contextlib
import os
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from ..stopping import Stop
from . import collectives


@contextlib.contextmanager
def profiling(folder: str, hand_over: Callable[[bytes], None], stop: Stop) -> Iterator[None]:
    """`hand_over` gets the compressed trace, also when the cell fails or is stopped."""
    kinds = torch.profiler.ProfilerActivity
    profiler = torch.profiler.profile(activities=[kinds.CPU, *([kinds.CUDA] if torch.cuda.is_available() else [])])
    has_left = threading.Event()

    def free_main_thread() -> None:
        while not has_left.wait(0.5):
            if stop.was_asked.is_set() and not stop.is_handling:
                collectives.abort_if_stuck()

    profiler.start()
    threading.Thread(target=free_main_thread, daemon=True).start()
    try:
        yield
    except BaseException:
        # Stopping the profiler waits for the GPU, which may be waiting for a peer that will never come.
        collectives.abort_if_stuck()
        raise
    finally:
        has_left.set()
        profiler.stop()
        path = Path(folder, f"trace-{os.getpid()}.json")
        profiler.export_chrome_trace(str(path))
        hand_over(zlib.compress(path.read_bytes(), 1))
        path.unlink()
