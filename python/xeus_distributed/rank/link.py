"""A rank's line to its agent, and its place among the ranks."""

from __future__ import annotations

import collections
import json
import os
import queue
import threading
from collections.abc import Iterator
from typing import Any

from .. import _core, notices

STACK_DESCRIPTOR = 3
CONTROL_DESCRIPTOR = 4

_pid: int | None = None
_keeping_order = threading.RLock()
caught_up: queue.SimpleQueue[None] = queue.SimpleQueue()

rank = int(os.environ.get("RANK", 0))
local_rank = int(os.environ.get("LOCAL_RANK", 0))
world_size = int(os.environ.get("WORLD_SIZE", 1))
local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
cell_serial = 0
"""The same on every rank, and different for each cell."""
_held: collections.deque[tuple[str, dict[str, Any]]] = collections.deque(maxlen=100)
_in_cell = False


def connect() -> None:
    global _pid
    _pid = os.getpid()
    notices.send_to(notice)


def is_rank() -> bool:
    """False in the notebook and in a rank's children, which must not speak for it."""
    return _pid == os.getpid()


def report(kind: str, **fields: Any) -> None:
    _send(json.dumps({"type": kind, **fields}, ensure_ascii=False).encode(errors="replace") + b"\n")


def begin_cell(serial: int) -> None:
    global cell_serial, _in_cell
    cell_serial = serial
    notices.send_to(notice)
    with _keeping_order:
        report("started")
        _in_cell = True
        while _held:
            kind, fields = _held.popleft()
            report(kind, **fields)


def end_cell(**fields: Any) -> None:
    global _in_cell
    with _keeping_order:
        _in_cell = False
        report("finished", **fields)


def is_in_cell() -> bool:
    return _in_cell


def report_in_order(kind: str, **fields: Any) -> None:
    """Returns once the agent has passed it on, so that text printed next cannot overtake it.

    Nobody listens between cells, so the last hundred reports wait for the next one.
    """
    with _keeping_order:
        if not _in_cell:
            _held.append((kind, fields))
            return
        # Left by a wait that an interrupt cut short.
        while not caught_up.empty():
            caught_up.get()
        report(kind, **fields)
        _send(b"\n")
        caught_up.get()


def _send(data: bytes) -> None:
    _core.write_whole(CONTROL_DESCRIPTOR, data)


def notice(text: str) -> None:
    """One line in the cell, however many ranks say it."""
    if is_rank() and _in_cell:
        report("notice", text=text)
    elif is_rank():
        _held.append(("notice", {"text": text}))


def orders() -> Iterator[dict[str, Any]]:
    """Read without a file object, whose lock a fork could inherit while it is held."""
    pending = b""
    while chunk := os.read(CONTROL_DESCRIPTOR, 1 << 16):
        *lines, pending = (pending + chunk).split(b"\n")
        yield from map(json.loads, lines)
