"""Reads torch's record of this rank's latest collectives."""

from __future__ import annotations

import pickle
import sys
from typing import Any

from ...common.private_names import relied_on
from . import collectives

_LATEST = 32
_SAME_SHAPES_EVERYWHERE = ("all_reduce", "broadcast", "reduce")


def recent(since_ns: int) -> list[dict[str, Any]]:
    """The latest collectives, each as the core's `recorded_collective`. Before torch 2.8, gloo records nothing."""
    sizes, entries = collectives.group_sizes(), []
    with relied_on("torch", "ranks that wait in different collectives may not be named"):
        c10d = sys.modules["torch"]._C._distributed_c10d
        for name in ("_dump_fr_trace", "_dump_nccl_trace") if sizes else ():
            # Stacks would take seconds to read.
            if hasattr(c10d, name):
                entries += pickle.loads(getattr(c10d, name)(True, False, False)).get("entries", ())
    calls: dict[tuple[str, int], dict[str, Any]] = {}
    for entry in entries:
        group = entry.get("process_group", ("",))[0]
        if group in sizes and not entry.get("is_p2p", True) and entry["time_created_ns"] >= since_ns:
            calls.setdefault((group, entry["collective_seq_id"]), _describe(entry, group, sizes[group]))
    ordered = sorted(calls.values(), key=lambda one: one["began_at"])
    oldest_unfinished = [one for one in ordered[:-_LATEST] if not one["is_done"]][:1]
    return oldest_unfinished + ordered[-_LATEST:]


def _describe(entry: dict[str, Any], group: str, members: int) -> dict[str, Any]:
    call = entry["profiling_name"].partition(":")[2].partition(" ")[0].replace("all_reduce_barrier", "barrier")
    if call in _SAME_SHAPES_EVERYWHERE:
        tensors = zip(entry.get("input_dtypes", ()), entry["input_sizes"], strict=False)
        call += f"({', '.join(f'{kind} {list(shape)}' for kind, shape in tensors)})"
    return {
        "group": group,
        "members": members,
        "number": entry["collective_seq_id"],
        "call": call,
        "is_done": entry["retired"] or entry["state"] == "completed",
        "began_at": entry["time_created_ns"] // 1000,
    }
