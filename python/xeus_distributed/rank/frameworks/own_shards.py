"""This rank's parts of the sharded tensors in a parcel."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from ...transfer.frameworks import shards, tensors
from ...transfer.pickler import Findings
from ...transfer.regions import Later
from ...transfer.way_back import WayBack


def collect(findings: Mapping[str, Findings], way_back: WayBack) -> tuple[dict[Any, Any], list[Later]]:
    """Returns the parcel's table of shards, and their memory. Ranks agree on a key, since they pickle alike."""
    table, extras, positions = {}, list[Later](), {}
    for name, found in findings.items():
        for place, tensor in enumerate(found.shards):
            way_back.shard_keys.setdefault(id(tensor), (name, place))
            if not (local := tensor.to_local().detach()).numel():
                continue
            if id(tensor) not in positions:
                positions[id(tensor)] = len(extras)
                extras.append(Later(local.nbytes, functools.partial(tensors.memory_of, local)))
            table[name, place] = (
                tuple(tensor.shape),
                shards.offset_of(tensor),
                tuple(local.shape),
                positions[id(tensor)],
            )
    return table, extras
