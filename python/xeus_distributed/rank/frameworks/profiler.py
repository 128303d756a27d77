"""`profile=`: runs the cell under torch's profiler."""

from __future__ import annotations

import contextlib
import os
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import torch


@contextlib.contextmanager
def profiling(folder: str, hand_over: Callable[[bytes], None]) -> Iterator[None]:
    """`hand_over` gets the compressed trace, also when the cell fails or is stopped."""
    kinds = torch.profiler.ProfilerActivity
    profiler = torch.profiler.profile(activities=[kinds.CPU, *([kinds.CUDA] if torch.cuda.is_available() else [])])
    try:
        with profiler:
            yield
    finally:
        path = Path(folder, f"trace-{os.getpid()}.json")
        profiler.export_chrome_trace(str(path))
        hand_over(zlib.compress(path.read_bytes(), 1))
        path.unlink()
