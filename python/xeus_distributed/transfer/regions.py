"""Arrays and tensors that share memory, as a slice and `torch.from_numpy` do, go as views of one block."""

from __future__ import annotations

import bisect
import ctypes
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

from . import rebuild

LARGE = 1 << 20
"""Smaller buffers are copied by each reader, so a small result does not keep a whole parcel alive."""


class Region(NamedTuple):
    start: int
    end: int
    owner: Any
    """Keeps the memory alive."""


class Block:
    def __init__(self, start: int, end: int, owners: list[Any]) -> None:
        self.start, self.end, self.owners = start, end, owners

    def __reduce__(self) -> Any:
        memory: Any = (ctypes.c_char * (self.end - self.start)).from_address(self.start)
        memory.owners = self.owners
        return rebuild.same, (pickle.PickleBuffer(memory),)


class SharedBlocks:
    def __init__(self, regions: Iterable[Region]) -> None:
        merged: list[Block] = []
        for start, end, owner in sorted({id(one.owner): one for one in regions}.values(), key=lambda one: one.start):
            if merged and start < merged[-1].end:
                merged[-1].end = max(merged[-1].end, end)
                merged[-1].owners.append(owner)
            else:
                merged.append(Block(start, end, [owner]))
        self._blocks = [block for block in merged if len(block.owners) > 1]
        self._starts = [block.start for block in self._blocks]

    def around(self, start: int, end: int) -> Block | None:
        position = bisect.bisect_right(self._starts, start) - 1
        return self._blocks[position] if position >= 0 and end <= self._blocks[position].end else None
