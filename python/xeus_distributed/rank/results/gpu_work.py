"""Work that is still queued on the GPU when a cell ends or has to be saved."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from ...common.gpu_placement import own_gpu

_SECONDS_FOR_QUEUED_WORK = 2


def _cuda_in_use() -> Any:
    """`torch.cuda` if this process has used it, else None."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def wait_for_queued_work() -> None:
    """NCCL's collectives may still be queued when the cell ends, and would be cut off with the process."""
    if (cuda := _cuda_in_use()) is None:
        return
    errors: list[Exception] = []

    def wait() -> None:
        try:
            # Asking any other GPU would create a context on it.
            for index in filter(cuda.memory_reserved, range(cuda.device_count())):
                cuda.synchronize(index)
        except Exception as error:
            errors.append(error)

    # The wait is on another thread, since an interrupt cannot end a wait inside CUDA.
    waiter = threading.Thread(target=wait, daemon=True)
    waiter.start()
    waiter.join()
    if errors:
        raise errors[0]


@contextlib.contextmanager
def beside_queued_work() -> Iterator[None]:
    """Copies from the GPU in this block do not wait behind a collective that a failed peer will never join."""
    if (cuda := _cuda_in_use()) is None:
        yield
        return
    # Each thread has its own current device, so this thread has to look for the GPU that is in use.
    gpu = next(filter(cuda.memory_reserved, [own_gpu(), *range(cuda.device_count())]), own_gpu())
    deadline = time.monotonic() + _SECONDS_FOR_QUEUED_WORK
    while not cuda.default_stream(gpu).query() and time.monotonic() < deadline:
        time.sleep(0.01)
    with cuda.stream(cuda.Stream(gpu)):
        yield
