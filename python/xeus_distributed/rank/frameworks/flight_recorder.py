"""Reads torch's record of this rank's latest collectives."""

from __future__ import annotations

import pickle
import sys
from typing import Any

from ...common.private_names import relied_on
from .. import gpu_work
from . import collectives

_LATEST = 32
_SAME_SHAPES_EVERYWHERE = ("all_reduce", "broadcast", "reduce")


def read(since_ns: int) -> tuple[list[dict[str, Any]], dict[str, int]]:
    """The `recent` and `begun` of the core's `position`. Before torch 2.8, gloo records nothing."""
    groups = {group.group_name: group for group in collectives.groups()}
    entries = _entries() if groups else []
    # Once the recorder has dropped entries, a group that has none may still have had calls.
    is_whole = all(entry["record_id"] == 0 for entry in entries[:1])
    begun = {_sequence_of(group, False): 0 for group in groups.values() if is_whole}
    calls: dict[tuple[str, int], dict[str, Any]] = {}
    for entry in entries:
        group = groups.get(entry.get("process_group", ("",))[0])
        if group is None or entry.get("is_p2p", True) or entry["time_created_ns"] < collectives.started_at_ns:
            continue
        call = _describe(entry, group)
        begun[call["group"]] = call["number"]
        if entry["time_created_ns"] >= since_ns:
            calls.setdefault((call["group"], call["number"]), call)
    begun |= {
        _sequence_of(group, True): collectives.calls_made(group)
        for group in groups.values()
        if collectives.uses_nccl(group)
    }
    ordered = sorted(calls.values(), key=lambda call: call["began_at"])
    oldest_unfinished = [call for call in ordered[:-_LATEST] if not call["is_done"]][:1]
    return oldest_unfinished + ordered[-_LATEST:], begun


def _entries() -> list[dict[str, Any]]:
    entries = []
    with relied_on("torch", "ranks that wait in different collectives may not be named"):
        c10d = sys.modules["torch"]._C._distributed_c10d
        # Reading NCCL's entries asks CUDA whether each has finished.
        with gpu_work.outside_captures() as may_ask:
            dumpers = ("_dump_fr_trace", "_dump_nccl_trace") if may_ask else ("_dump_fr_trace",)
            for name in dumpers:
                # Stacks would take seconds to read.
                if hasattr(c10d, name):
                    entries += pickle.loads(getattr(c10d, name)(True, False, False)).get("entries", ())
    return entries


def _sequence_of(group: Any, is_nccl: bool) -> str:
    """Each back end of a group counts its own calls, and groups that were split from one can share a name."""
    first = sys.modules["torch.distributed"].get_global_rank(group, 0)
    return f"{group.group_name} {first} {'nccl' if is_nccl else 'other'}"


def _describe(entry: dict[str, Any], group: Any) -> dict[str, Any]:
    backend, _, name = entry["profiling_name"].partition(":")
    call = name.partition(" ")[0].replace("all_reduce_barrier", "barrier")
    if call in _SAME_SHAPES_EVERYWHERE:
        tensors = zip(entry.get("input_dtypes", ()), entry["input_sizes"], strict=False)
        call += f"({', '.join(f'{kind} {list(shape)}' for kind, shape in tensors)})"
    return {
        "group": _sequence_of(group, backend == "nccl"),
        "members": group.size(),
        "number": entry["collective_seq_id"],
        "call": call,
        "is_done": entry["retired"] or entry["state"] == "completed",
        "began_at": entry["time_created_ns"] // 1000,
        "is_queued": backend == "nccl",
    }
