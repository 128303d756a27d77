"""A GPU runs behind the code that queues its work. That work can be stuck behind a lost peer, or can have failed."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..common.gpu_placement import own_gpu

_capturing = threading.RLock()
_graphs_being_captured: set[int] = set()
_streams_of_steps: collections.deque[Any] = collections.deque(maxlen=4)


def cuda_in_use() -> Any:
    """`torch.cuda` if this process has used it, else None."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def _gpus_in_use(cuda: Any) -> list[int]:
    """The GPUs on which torch has reserved memory, this rank's own first.

    Any query to another GPU would create a context on it. The current device is no guide, since each thread
    starts out on GPU 0.
    """
    return list(filter(cuda.memory_reserved, dict.fromkeys([own_gpu(), *range(cuda.device_count())])))


def failure() -> str:
    """The GPU's error, or an empty text. After a fault such as a device-side assert, every call to CUDA raises."""
    try:
        _is_idle()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return ""


def _is_idle() -> bool:
    cuda = cuda_in_use()
    with outside_captures() as may_ask:
        if cuda is None or not may_ask:
            return True
        return all(stream.query() for stream in [*map(cuda.default_stream, _gpus_in_use(cuda)), *_streams_of_steps])


def wait_for_queued_work(seconds: float | None = None) -> bool:
    """Returns whether the work has finished, and raises if it has failed."""
    if (cuda := cuda_in_use()) is None:
        return True
    errors: list[Exception] = []

    def wait() -> None:
        try:
            for gpu in _gpus_in_use(cuda):
                cuda.set_device(gpu)
                cuda.synchronize(gpu)
        except Exception as error:
            errors.append(error)

    # The wait is on another thread, since an interrupt cannot end a wait inside CUDA.
    waiter = threading.Thread(target=wait, daemon=True)
    waiter.start()
    waiter.join(seconds)
    if errors:
        raise errors[0]
    return not waiter.is_alive()


def is_stuck(seconds: float) -> bool:
    with contextlib.suppress(RuntimeError):
        return not wait_for_queued_work(seconds)
    return False


def wait_for_event(event: Any) -> None:
    """Returns as soon after the work as CUDA's own wait would, and unlike that can be interrupted."""
    spins_until = time.monotonic() + 5
    while not event.query():
        time.sleep(0 if time.monotonic() < spins_until else 0.001)


def note_stream_of_step() -> None:
    """Remembers the current stream, since a save has to wait for training on a side stream too."""
    if (cuda := cuda_in_use()) is not None and not _graphs_being_captured:
        _streams_of_steps.append(cuda.current_stream())


@contextlib.contextmanager
def beside_queued_work(seconds: float, still_working: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Waits up to `seconds` for the queued work. Copies from the GPU in the block do not wait for the rest of it."""
    cuda, deadline, stream = cuda_in_use(), time.monotonic() + seconds, None
    with contextlib.suppress(RuntimeError):
        while not _is_idle() and time.monotonic() < deadline:
            still_working()
            time.sleep(0.01)
        if cuda and (gpus := _gpus_in_use(cuda)):
            if threading.current_thread() is not threading.main_thread():
                cuda.set_device(gpus[0])
            stream = cuda.Stream(gpus[0])
    with contextlib.nullcontext() if stream is None else cuda.stream(stream):
        yield


@contextlib.contextmanager
def beginning_capture(graph: object) -> Iterator[None]:
    with _capturing:
        yield
        _graphs_being_captured.add(id(graph))


def end_capture(graph: object) -> None:
    _graphs_being_captured.discard(id(graph))


@contextlib.contextmanager
def outside_captures() -> Iterator[bool]:
    """Gives whether the block may ask CUDA about its work: a question from any thread spoils a graph's capture."""
    with _capturing:
        yield not _graphs_being_captured


def is_capturing() -> bool:
    return bool(_graphs_being_captured)
