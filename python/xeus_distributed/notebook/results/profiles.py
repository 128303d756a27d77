"""`profile=`: joins the ranks' traces into one file, and says where each rank's time went."""

from __future__ import annotations

import gzip
import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from IPython.core.error import UsageError

from ... import _core
from ...common import notices
from ...transfer.parcel import Parcel

Event = dict[str, Any]
_LANES_OF_A_RANK = 100


def check_file(name: str) -> None:
    """Checks that the file can be written, before the launch, so that a wrong path does not cost the run."""
    path = Path(name)
    if path.is_dir() or not os.access(path if path.exists() else path.absolute().parent, os.W_OK):
        raise UsageError(f"profile={name}: that file cannot be written; does its folder exist?")


def write(options: _core.Options, saves: list[tuple[int, Parcel]]) -> None:
    noun = "trial" if options.each else "rank"
    traces = {index: _trace_in(parcel) for index, parcel in sorted(saves, key=lambda save: save[0])}
    if not traces:
        return notices.say(f"no {noun} got as far as handing over its profile")
    origin = min(trace.get("baseTimeNanoseconds", 0) for trace in traces.values())
    events = [
        event for index, trace in traces.items() for event in _in_own_lanes(trace, f"{noun} {index}", index, origin)
    ]
    # A stored job has the path as it was typed.
    path = Path(options.profile).expanduser()
    text = json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode()
    print(f"{'':10}{'compute':>12}{'communication':>16}{'waiting for data':>19}{'all':>12}")
    for index, trace in traces.items():
        print(
            "{:10}{:10.3f} s{:14.3f} s{:17.3f} s{:10.3f} s".format(
                f"{noun} {index}", *_seconds_spent(trace["traceEvents"])
            )
        )
    try:
        path.write_bytes(gzip.compress(text, 3) if path.suffix == ".gz" else text)
    except OSError as error:
        return notices.say(f"the trace could not be written: {error}")
    print(f"Wrote {path}, which Perfetto opens.")


def _trace_in(parcel: Parcel) -> Any:
    found: dict[str, bytes] = {}
    parcel.load(found.__setitem__)
    return json.loads(zlib.decompress(found["trace"]).decode(errors="replace"), strict=False)


def _in_own_lanes(trace: Any, name: str, index: int, origin: int) -> Iterable[Event]:
    """The trace's events with ids of their own, since every trace numbers its processes and arrows alike."""
    lanes: dict[Any, int] = {}
    offset = (trace.get("baseTimeNanoseconds", 0) - origin) / 1000
    for event in trace["traceEvents"]:
        is_about_process = event["ph"] == "M" and event["name"].startswith("process_")
        if is_about_process or isinstance(event.get("pid"), str):
            continue
        moved = {**event, "pid": lanes.setdefault(event["pid"], (index + 1) * _LANES_OF_A_RANK + len(lanes))}
        if "ts" in event:
            moved["ts"] = event["ts"] + offset
        if isinstance(event.get("id"), int):
            moved["id"] = event["id"] + (index << 40)
        yield moved
    on_gpu = {event["pid"] for event in trace["traceEvents"] if event.get("cat") == "kernel"}
    for pid, lane in lanes.items():
        label = f"{name}, GPU {pid}" if pid in on_gpu else name
        yield {"ph": "M", "name": "process_name", "pid": lane, "args": {"name": label}}
        yield {"ph": "M", "name": "process_sort_index", "pid": lane, "args": {"sort_index": lane}}


def _seconds_spent(events: list[Event]) -> tuple[float, float, float, float]:
    """The seconds of compute, of communication, of waiting for data, and in all. No moment counts twice.

    On a GPU its kernels are the compute, and on the CPU the operators are.
    """
    spans = [event for event in events if event["ph"] == "X"]
    kernels = [span for span in spans if span.get("cat") == "kernel"]
    data = [span for span in spans if span["name"].startswith("enumerate(DataLoader)")]
    communication = [span for span in spans if span["name"].startswith("gloo:")]
    communication += (kernel for kernel in kernels if kernel["name"].startswith("nccl"))
    compute = [kernel for kernel in kernels if not kernel["name"].startswith("nccl")]
    if kernels:
        busy = _covered(compute)
        waiting = _covered(compute + data) - busy
    else:
        # A loader without workers runs operators of its own.
        compute = [span for span in spans if span["name"].startswith("aten::")]
        waiting = _covered(data)
        busy = _covered(compute + data) - waiting
    return busy, _covered(compute + data + communication) - busy - waiting, waiting, _covered(spans)


def _covered(spans: list[Event]) -> float:
    total, reached = 0.0, float("-inf")
    for start, end in sorted((span["ts"], span["ts"] + span["dur"]) for span in spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total / 1e6
