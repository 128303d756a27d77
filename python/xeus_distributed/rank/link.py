"""A rank's connection to its supervisor, through its agent."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import itertools
import json
import os
import queue
import threading
from collections.abc import Iterator
from typing import Any

from .. import _core
from ..common import notices
from . import messages

STACK_DESCRIPTOR = 3
CONTROL_DESCRIPTOR = 4

master_address, master_port = "", 0
"""Where the ranks meet, as the rank was started. A cell may change the variables."""
_pid: int | None = None
_keeping_order = threading.RLock()
_requests = itertools.count(1)
_waiting_for_answers: dict[int, queue.SimpleQueue[Any]] = {}
_held: collections.deque[messages.Display | messages.ClearOutput | messages.Notice] = collections.deque(maxlen=100)
"""Nobody listens between cells, so the last of what threads show meanwhile waits for the next cell."""
_parcels_on_their_way: dict[int, Any] = {}
_parcel_taken = threading.Condition()
_refusals: list[str] = []
_may_be_alone = threading.Event()


class CellLink:
    """One cell's share of the connection. What is reported through it belongs to that cell."""

    def __init__(self, number: int, serial: int, class_token: str | None, has_widgets: bool = False) -> None:
        self.number = number
        self.serial = serial
        """The notebook's number for the cell, which is the same on every rank."""
        self.class_token = class_token
        self.has_widgets = has_widgets
        """Whether widgets work. False where no front end can reach the rank, as in a background job."""
        self.has_notebook = False
        """Whether the notebook waits for the cell, and so can answer."""
        self.team: Any = None
        """What a `map` in this cell shares its work through."""
        self.is_open = False
        self._noticed: set[str] = set()

    def open(self) -> None:
        with _keeping_order:
            send(messages.Started(self.number))
            self.is_open = True
            _cells[:] = [*(earlier for earlier in _cells if earlier.is_open), self]
            _cell_of_context.set(self)
            while _held:
                report = _held.popleft()
                report.cell = self.number
                send(report)

    def close(self, last_report: messages.Finished) -> None:
        with _keeping_order:
            self.is_open = False
            send(last_report)

    def notice(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            if self.is_open:
                send(messages.Notice(self.number, text))
            else:
                _held.append(messages.Notice(self.number, text))

    def show(self, report: messages.Display | messages.ClearOutput) -> None:
        """Returns once the agent has passed the report on, so that text which is printed next cannot overtake it."""
        with _keeping_order:
            if not self.is_open:
                _held.append(report)
                return
            catch_up(report)


_cells = [CellLink(0, 0, None)]
"""The open cells, oldest first, or else the last cell that was open."""
_cell_of_context: contextvars.ContextVar[CellLink | None] = contextvars.ContextVar("cell", default=None)


def cell() -> CellLink:
    """The cell whose code is calling. A thread that cannot tell belongs to the oldest open cell."""
    return next(
        (candidate for candidate in (_cell_of_context.get(), *_cells) if candidate is not None and candidate.is_open),
        _cells[-1],
    )


def speak_for_this_process() -> None:
    """Makes this process count as the rank. A template does so too, so that its imports' notices wait for a cell."""
    global _pid
    _pid = os.getpid()
    notices.send_by_default_to(notice)


def connect() -> None:
    global master_address, master_port
    master_address, master_port = os.environ.get("MASTER_ADDR", ""), int(os.environ.get("MASTER_PORT", 0))
    speak_for_this_process()
    send(messages.Hello(messages.VERSION))


def is_rank() -> bool:
    """Whether this process is a rank. A rank's children are not, and must not speak for it."""
    return _pid == os.getpid()


def send(*reports: messages.Report) -> None:
    _core.write_whole(CONTROL_DESCRIPTOR, b"".join(map(messages.encode, reports)))


def catch_up(*reports: messages.Report) -> None:
    """Sends the reports, and returns once the agent has passed on all that this rank has sent."""
    with new_request() as (request, answers):
        send(*reports, messages.CatchUp(request))
        answers.get()


def notice(text: str) -> None:
    """Shows one line in the cell, however many ranks say it."""
    if is_rank():
        cell().notice(text)


@contextlib.contextmanager
def new_request() -> Iterator[tuple[int, queue.SimpleQueue[Any]]]:
    """Gives a request's number, and the queue that gets its answer. An answer that comes later is dropped."""
    request = next(_requests)
    try:
        yield request, _waiting_for_answers.setdefault(request, queue.SimpleQueue())
    finally:
        _waiting_for_answers.pop(request, None)


def hand_over(cell: int, parcel: Any, entry: _core.Entry) -> None:
    """Announces a parcel at once, so that nothing which happens to this rank later can lose the parcel."""
    request = next(_requests)
    _parcels_on_their_way[request] = parcel
    is_owed = entry.kind == _core.Kind.RESULTS and bool(entry.names)
    send(messages.Packed(cell, request, parcel.path, not is_owed, entry.text()))


def wait_until_parcels_are_taken() -> bool:
    """Returns False if any parcel since the last call did not arrive."""
    with _parcel_taken:
        _parcel_taken.wait_for(lambda: not _parcels_on_their_way or _may_be_alone.is_set())
        have_arrived = not _refusals
        _refusals.clear()
        return have_arrived


def stop_waiting_for_answers() -> None:
    """For a rank whose supervisor may be gone."""
    _may_be_alone.set()
    with _parcel_taken:
        _parcel_taken.notify_all()


def deliver(answer: messages.Answer | messages.CaughtUp | messages.Met | messages.Claimed) -> None:
    if isinstance(answer, messages.Answer) and answer.request in _parcels_on_their_way:
        with _parcel_taken:
            if answer.text is not None:
                _refusals.append(answer.text)
            del _parcels_on_their_way[answer.request]
            _parcel_taken.notify_all()
    if (answers := _waiting_for_answers.get(answer.request)) is not None:
        answers.put(answer)


def decide(cell_number: int, topic: str, proposal: Any) -> Any:
    """Returns the proposal of the first rank that came to the topic."""
    with new_request() as (request, answers):
        send(messages.Propose(cell_number, request, topic, json.dumps(proposal)))
        return json.loads(answers.get().text)
