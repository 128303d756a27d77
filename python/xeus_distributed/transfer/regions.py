"""Arrays and tensors that share memory, as a slice and `torch.from_numpy` do, go as views of one block."""

from __future__ import annotations

import bisect
import ctypes
import operator
import pickle
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from . import rebuild

LARGE = 1 << 20
"""Smaller buffers are copied by each reader, so a small result does not keep a whole parcel alive."""


Region = tuple[int, int, Any]
"""Where memory starts and ends, and the object that keeps it alive."""


class Later(NamedTuple):
    """Memory that has to be copied before it can be written, as a GPU's has."""

    size: int
    fetch: Callable[[], Any]


class Block:
    """A range of this process's memory, with the objects that keep it alive. It pickles as a buffer, without a copy."""

    def __init__(self, start: int, end: int, owners: list[Any]) -> None:
        self.start, self.end, self.owners = start, end, owners

    def memory(self) -> Any:
        memory: Any = (ctypes.c_char * (self.end - self.start)).from_address(self.start)
        memory.owners = self.owners
        return memory

    def __reduce__(self) -> Any:
        return rebuild.same, (pickle.PickleBuffer(self.memory()),)


class SharedBlocks:
    """Merges overlapping regions into blocks. A region that overlaps no other gets no block."""

    def __init__(self, regions: Iterable[Region]) -> None:
        self._blocks: list[Block] = []
        owners: list[Any] = []
        reach = 0
        by_owner = {id(region[2]): region for region in regions}
        for start, end, owner in sorted(by_owner.values(), key=operator.itemgetter(0)):
            if start >= reach:
                first, owners = start, []
            reach = max(reach, end)
            owners.append(owner)
            if len(owners) == 2:
                self._blocks.append(Block(first, reach, owners))
            elif len(owners) > 2:
                self._blocks[-1].end = reach
        self._starts = [block.start for block in self._blocks]

    def around(self, start: int, end: int) -> Block | None:
        if not self._blocks:
            return None
        position = bisect.bisect_right(self._starts, start) - 1
        return self._blocks[position] if position >= 0 and end <= self._blocks[position].end else None
