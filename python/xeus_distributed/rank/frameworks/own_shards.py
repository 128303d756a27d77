"""This rank's parts of the sharded values in a parcel."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from ...transfer.frameworks import tensors
from ...transfer.pickler import Findings
from ...transfer.regions import Later
from ...transfer.way_back import WayBack


def collect(findings: Mapping[str, Findings], way_back: WayBack) -> tuple[dict[Any, Any], list[Later]]:
    """Returns the parcel's table of shards, and their memory. Ranks agree on a key, since they pickle alike."""
    table, extras, entries = {}, list[Later](), {}

    def put(tensor: Any) -> int:
        extras.append(Later(tensor.nbytes, functools.partial(tensors.memory_of, tensor)))
        return len(extras) - 1

    for name, found in findings.items():
        for place, shard in enumerate(found.shards):
            way_back.shard_keys.setdefault(id(shard.owner), (name, place))
            if id(shard.owner) not in entries:
                entries[id(shard.owner)] = shard.describe(put)
            if entries[id(shard.owner)] is not None:
                table[name, place] = entries[id(shard.owner)]
    return table, extras
