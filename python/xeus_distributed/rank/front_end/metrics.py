"""Takes what `report` is given, and sends it in batches from a thread, so that the training loop pays little."""

from __future__ import annotations

import _thread
import array
import collections
import contextlib
import itertools
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ... import reporting
from ...common import notices
from ...common.kinds import instance_of
from .. import gpu_work, link, messages

_SEND_EVERY = 0.1
_ROWS_IN_A_MESSAGE = 20_000
_PLAIN = frozenset((float, bool))


class _PendingNumber(NamedTuple):
    """A number that a device has yet to compute."""

    is_ready: Callable[[], bool]
    value: Any


Batches = dict[tuple[str, ...], "array.array[float]"]
"""For each set of names, the rows of its reports. A row has the report's order, its step and then its numbers."""


class Outbox:
    """Holds reports until their numbers have been computed and someone takes them."""

    def __init__(self) -> None:
        self._pending: collections.deque[tuple[Any, dict[str, Any]]] = collections.deque()
        self.order = itertools.count()
        self.calls: collections.Counter[tuple[str, ...]] = collections.Counter()
        """The number of reports with each set of names, which stands in for a step that is not given."""

    def add(self, step: Any, numbers: dict[str, Any]) -> None:
        if not _PLAIN.issuperset(map(type, numbers.values())) or "rank" in numbers:
            numbers = {name: read for name, value in numbers.items() if (read := _read(name, value)) is not None}
        self._pending.append((step if step is None or type(step) is int else _read("step", step), numbers))

    def take_batches(self, waits: bool) -> Batches:
        batches: Batches = collections.defaultdict(lambda: array.array("d"))
        for _ in range(min(len(self._pending), _ROWS_IN_A_MESSAGE)):
            step, numbers = self._pending[0]
            names = tuple(numbers)
            row = [self.calls[names] if step is None else step, *numbers.values()]
            if _PendingNumber in map(type, row):
                if not waits and not all(_has_ended(number) for number in row if type(number) is _PendingNumber):
                    break
                row = [_wait_for_number(number) if type(number) is _PendingNumber else number for number in row]
            self._pending.popleft()
            self.calls[names] += 1
            batches[names].fromlist([next(self.order), _as_float(row[0]), *row[1:]])
        return batches


class _RanksOutbox(Outbox):
    """An outbox whose own thread sends the reports to the supervisor."""

    def __init__(self) -> None:
        super().__init__()
        self.cell: int | None = None
        self._has_thread = False
        self._sending = threading.Lock()

    def add(self, step: Any, numbers: dict[str, Any]) -> None:
        Outbox.add(self, step, numbers)
        if not self._has_thread:
            self._has_thread = True
            _thread.start_new_thread(self._keep_sending, ())

    def _keep_sending(self) -> None:
        while True:
            time.sleep(_SEND_EVERY)
            self.send(waits=False)

    def drop_unfinished(self) -> None:
        """Numbers that a failed cell's device has not finished must not go into the next cell's curves."""
        with self._sending:
            self._pending.clear()

    def send(self, waits: bool) -> None:
        with self._sending:
            while self.cell is not None and self._pending and (batches := self.take_batches(waits)):
                link.send(
                    *(messages.Metrics(self.cell, list(names), rows.tobytes()) for names, rows in batches.items())
                )


def _has_ended(number: _PendingNumber) -> bool:
    """Whether the device has computed the number, or has failed and never will."""
    with gpu_work.outside_captures() as may_ask, contextlib.suppress(RuntimeError):
        return may_ask and number.is_ready()
    return True


def _wait_for_number(number: _PendingNumber) -> float:
    """NaN if the device has failed, since the host's copy holds garbage until the device has filled it in."""
    try:
        while not _has_ended(number):
            time.sleep(0.001)
        with gpu_work.outside_captures() as may_ask:
            return _as_float(number.value) if not may_ask or number.is_ready() else math.nan
    except RuntimeError:
        return math.nan


def _as_float(value: Any) -> float:
    # The conversion runs a framework's code, and an error in it must not end the thread that sends the reports.
    with contextlib.suppress(Exception):
        return float(value)
    return math.nan


def _read(name: str, value: Any) -> float | _PendingNumber | None:
    """A mistake in what is reported costs a notice, and not the run."""
    try:
        if name == "rank" or isinstance(value, str | bytes):
            raise TypeError
        if instance_of(value, "torch", "Tensor"):
            return _read_tensor(value)
        if hasattr(value, "is_ready") and value.size == 1:
            return _PendingNumber(value.is_ready, value.reshape(()))
        return float(value)
    except Exception:
        why = (
            "each point has its rank already" if name == "rank" else f"a {type(value).__name__} that is not one number"
        )
        notices.say(f"report() leaves out `{name}`: {why}")
        return None


def _read_tensor(tensor: Any) -> float | _PendingNumber:
    tensor = tensor.detach()
    # Reading a sharded tensor whole would take a collective.
    tensor = (tensor.to_local() if hasattr(tensor, "to_local") else tensor).reshape(())
    if not tensor.is_cuda:
        return float(tensor)
    if gpu_work.is_capturing():
        return math.nan
    # Reading the tensor at once would wait for all queued work, and so for the peers' part in that work.
    cuda = sys.modules["torch"].cuda
    copy = tensor.to("cpu", non_blocking=True)
    return _PendingNumber(cuda.current_stream(tensor.device).record_event().query, copy)


_outbox = _RanksOutbox()


def install() -> None:
    # The order starts from the time, so that a restarted rank's reports come after its earlier ones.
    _outbox.order = itertools.count(time.time_ns() // 1000)
    reporting.record_with(_outbox.add)
    os.register_at_fork(after_in_child=lambda: reporting.record_with(None))


def begin_cell(number: int) -> None:
    _outbox.cell = number
    _outbox.calls.clear()


def end_cell(has_succeeded: bool) -> None:
    """Sends the last reports. Only a cell that succeeded waits for them, since a failed device may never finish."""
    _outbox.send(waits=has_succeeded)
    _outbox.cell = None
    _outbox.drop_unfinished()


def describe_numbers(values: dict[str, Any]) -> str:
    """A line of `name=number` for the values that are single numbers, or dictionaries of them."""
    flat: dict[Any, Any] = {}
    for name, value in values.items():
        flat |= dict(itertools.islice(value.items(), 6)) if type(value) is dict else {name: value}
    words = []
    for name, value in flat.items():
        # The line is only a summary, so a value whose `shape` or `item` raises is left out of it.
        with contextlib.suppress(Exception):
            number = value.item() if getattr(value, "shape", None) == () else value
            if isinstance(number, int | float):
                words.append(f"{name}={number:.4g}" if isinstance(number, float) else f"{name}={number}")
    return " ".join(words)
