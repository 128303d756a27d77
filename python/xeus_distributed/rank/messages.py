"""What a rank and its supervisor say to each other. `src/messages/rank_messages.hpp` explains each type.

On the stream a message is each frame's size and a space, one line of JSON, and then the frames. A field of bytes is a
frame, and the JSON has the type and the other fields.
"""

# Annotations are evaluated here, because they are what a message is checked against.
import json
import os
import re
from collections.abc import Iterator
from typing import Any, dataclass_transform, get_args

VERSION = 5


@dataclass_transform()
class Message:
    """The base of all orders and reports. A subclass's annotations are its fields.

    A type checker sees messages as dataclasses. Real ones would be slow to define, at the start of every rank.
    """

    def __init__(self, *values: Any, **named: Any) -> None:
        vars(self).update(zip(type(self).__annotations__, values, strict=not named), **named)


class RunCell(Message):
    cell: int
    module: str
    data_path: str
    snapshot_path: str
    selected: bool
    owes_pulled: bool
    owes_gathered: bool
    trial: int | None
    source: bytes
    description: bytes


class Stopping(Message):
    cell: int


class Save(Message):
    cell: int


class Release(Message):
    cell: int


class Answer(Message):
    request: int
    text: str | None


class CaughtUp(Message):
    request: int


class ReportPosition(Message):
    cell: int


class AbortCollectives(Message):
    pass


class GiveUpWaiting(Message):
    cell: int
    reason: str


class ShutDown(Message):
    pass


class WaitAtStep(Message):
    request: int
    steps: int
    reports: int


class CarryOn(Message):
    pass


class CountSteps(Message):
    request: int


class LandAt(Message):
    step: int
    round: int


class DropAutosaves(Message):
    cell: int
    before_round: int


class Rescue(Message):
    is_terminated: bool


class Signalled(Message):
    number: int


class Met(Message):
    request: int
    refusal: str
    texts: bytes


class Claimed(Message):
    request: int
    first: int
    done: int
    failed: int


class PassedOn(Message):
    sender: int
    content: bytes


class FromFrontEnd(Message):
    topic: str
    content: bytes


Order = (
    RunCell | Stopping | Save | Release | Answer | CaughtUp | ReportPosition | AbortCollectives | GiveUpWaiting
    | ShutDown | WaitAtStep | CarryOn | CountSteps | LandAt | DropAutosaves | Rescue | Signalled
    | Met | Claimed | PassedOn | FromFrontEnd
)  # fmt: skip


class Hello(Message):
    version: int


class BadMessage(Message):
    problem: str


class CatchUp(Message):
    request: int


class Started(Message):
    cell: int


class Error(Message):
    cell: int
    summary: str
    traceback: str
    signature: str
    exit_code: int


class Packed(Message):
    cell: int
    request: int
    path: str
    is_save: bool
    described: str


class Finished(Message):
    cell: int
    hosts_store: bool
    has_spare: bool
    value: bytes
    notes: bytes
    weights: str


class Display(Message):
    cell: int
    updates: str
    bundle: bytes


class ClearOutput(Message):
    cell: int


class Notice(Message):
    cell: int
    text: str


class Question(Message):
    cell: int
    request: int
    prompt: str
    password: bool


class Position(Message):
    cell: int
    stack: str
    collective: str
    recent: list[dict[str, Any]]
    begun: dict[str, int]
    now: int
    is_final: bool


class Handling(Message):
    cell: int
    is_handling: bool
    waits_for_peer: bool


class Saving(Message):
    cell: int


class Saved(Message):
    cell: int


class Loaded(Message):
    cell: int


class AtStep(Message):
    request: int
    steps: int
    reports: int
    has_reported: bool
    is_waiting: bool


class BeforeCollective(Message):
    cell: int
    request: int
    call: str


class Metrics(Message):
    cell: int
    names: list[str]
    rows: bytes


class Gathered(Message):
    cell: int
    text: str


class Replica(Message):
    cell: int
    name: str
    layout: str
    sums: bytes


class Training(Message):
    cell: int
    has_peers: bool


class SaveSoon(Message):
    cell: int


class StepsMade(Message):
    request: int
    steps: int
    patience_ms: int


class Landed(Message):
    cell: int


class Autosaved(Message):
    cell: int
    round: int
    step: int
    pause_ms: int


class Meet(Message):
    cell: int
    request: int
    text: str
    is_opening: bool


class Claim(Message):
    cell: int
    request: int
    count: int
    done: int
    failed: int


class Propose(Message):
    cell: int
    request: int
    topic: str
    text: str


class PassOn(Message):
    cell: int
    ranks: list[int]
    content: bytes


class Likeness(Message):
    cell: int
    key: str
    text: str
    needs_all: bool
    is_of_trials: bool


class ForFrontEnd(Message):
    topic: str
    content: bytes


Report = (
    Hello | BadMessage | CatchUp | Started | Error | Packed | Finished | Display
    | ClearOutput | Notice | Question | Position | Handling | Saving | Saved | Loaded | AtStep
    | BeforeCollective | Metrics | Gathered | Replica | Training | SaveSoon | StepsMade | Landed | Autosaved
    | Meet | Claim | Propose | PassOn | Likeness | ForFrontEnd
)  # fmt: skip

TYPE_NAMES = {kind: re.sub(r"\B(?=[A-Z])", "_", kind.__name__).lower() for kind in get_args(Order | Report)}
_ORDERS = {TYPE_NAMES[kind]: kind for kind in get_args(Order)}
_FRAME_SIZES = re.compile(rb"(?:\d{1,18} )*")
_to_json = json.JSONEncoder(ensure_ascii=False).encode


def encode(report: Report) -> bytes:
    fields = dict(vars(report))
    frames = [fields.pop(name) for name, kind in type(report).__annotations__.items() if kind is bytes]
    header = _to_json({"type": TYPE_NAMES[type(report)], **fields}).encode(errors="replace")
    return b"".join([*(b"%d " % len(frame) for frame in frames), header, b"\n", *frames])


def decode(header: bytes, frames: list[bytes]) -> Order | BadMessage:
    """Returns the order, or the report to send back if the message cannot be read."""
    try:
        fields = json.loads(header)
        name = fields["type"]
        kind = _ORDERS.get(name)
    except (ValueError, TypeError, KeyError, RecursionError):
        return BadMessage("it is not a JSON object with a type")
    if kind is None:
        return BadMessage(f"it has the unknown type {name!r}")
    unused_frames = frames[::-1]
    values: list[Any] = []
    for field, expected in kind.__annotations__.items():
        values.append(unused_frames.pop() if expected is bytes and unused_frames else fields.get(field, ...))
        if type(values[-1]) not in (get_args(expected) or (expected,)):
            return BadMessage(f"the message {name!r} has no valid {field!r}")
    return BadMessage(f"the message {name!r} has too many frames") if unused_frames else kind(*values)


def read(descriptor: int) -> Iterator[Order | BadMessage]:
    """Yields orders until the stream ends, without a file object, whose lock a fork could inherit while held."""
    pending = bytearray()
    while chunk := os.read(descriptor, 1 << 16):
        pending += chunk
        while (line_end := pending.find(b"\n")) >= 0:
            prefix = _FRAME_SIZES.match(pending)[0]  # type: ignore[index]
            sizes = list(map(int, prefix.split()))
            if len(pending) <= line_end + sum(sizes):
                break
            header, frames, start = bytes(pending[len(prefix) : line_end]), [], line_end + 1
            for size in sizes:
                frames.append(bytes(pending[start : (start := start + size)]))
            del pending[:start]
            yield decode(header, frames)
