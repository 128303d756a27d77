"""Pieces of a tensor that lie on several ranks: how a rank lists its own, and how the notebook joins them."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from .. import parcel

Put = Callable[[Any], int]
"""Adds a tensor's memory to the parcel's extras, and returns its position there."""
Team = tuple[int, ...]
"""The ranks that have one value between them. Other ranks may have another value under the same name."""

MISSING = "it is sharded, and some rank's part of it is missing"
_MOST_BYTES_IN_TABLE = 16


class Shard(NamedTuple):
    """This rank's part of one value, as `Findings.shards` has it."""

    owner: Any
    """Stands for the value in each scan and in the pickle, which finds its key by this object's id."""
    describe: Callable[[Put], Any]
    """Returns the value's entry in the parcel's table, or None. An entry has only Python's own types."""


class Piece(NamedTuple):
    """Consecutive elements of a tensor, in the order of its memory."""

    data: Any
    start: int
    shape: tuple[int, ...]
    """The whole tensor's, as the strides are."""
    strides: tuple[int, ...]

    @classmethod
    def of_whole(cls, tensor: Any) -> Piece:
        return cls(tensor.detach(), 0, tuple(tensor.shape), row_major(tensor.shape))

    def as_whole(self) -> Any:
        """For a piece that has every element."""
        return self.data.contiguous().as_strided(self.shape, self.strides)

    def describe(self, put: Put) -> tuple[Any, ...]:
        # Each extra is a file in a save, and an optimizer has a step counter for each parameter.
        if self.data.nbytes <= _MOST_BYTES_IN_TABLE:
            memory: bytes | int = bytes(self.data.cpu().flatten().view(torch.uint8).tolist())
        else:
            memory = put(self.data)
        return self.shape, self.strides, str(self.data.dtype).removeprefix("torch."), self.start, memory


def row_major(shape: Iterable[int]) -> tuple[int, ...]:
    return tuple(torch.empty(tuple(shape), device="meta").stride())


def note(shard: Shard, tensors: Iterable[Any], pickler: Any) -> Any:
    """Enters a shard, whose memory is in `tensors`, in the findings. Returns its key, which a scan does not have."""
    for tensor in tensors:
        if pickler.way_back.has_lost_gpu and tensor.is_cuda:
            raise pickle.PicklingError("it is on a GPU that has failed")
        if tensor.is_meta:
            raise pickle.PicklingError("it is sharded on the meta device, and so has no values")
        pickler.findings.size += tensor.nbytes
    pickler.findings.shards.append(shard)
    return pickler.way_back.shard_keys.get(id(shard.owner))


class SplitTensor:
    """Pickles as the tensor that this piece and the other ranks' pieces make up."""

    def __init__(self, owner: Any, piece: Piece, team: Team, pickler: Any) -> None:
        key = note(Shard(owner, lambda put: (team, piece.describe(put))), [piece.data], pickler)
        self._arguments = key, team

    def __reduce__(self) -> Any:
        return _joined_tensor, self._arguments


def entries_of(key: Any, team: Team) -> list[tuple[parcel.Parcel, Any]]:
    """What each of the team's parcels has under the key. The parcel that is being loaded comes first."""
    own = parcel.being_loaded()
    found = [(holder, holder.header.shards.get(key)) for holder in (own, *own.siblings)]
    return [(holder, entry[1]) for holder, entry in found if entry is not None and entry[0] == team]


def join(described: list[tuple[parcel.Parcel, Any]]) -> Any:
    """Makes a tensor of what `Piece.describe` returned on each rank."""
    if not described:
        raise ValueError(MISSING)
    shape, strides, dtype_name = layout = described[0][1][:3]
    whole = torch.empty(math.prod(shape), dtype=getattr(torch, dtype_name), device="cpu")
    counts: dict[int, int] = {}
    for holder, (*its_layout, start, memory) in described:
        if tuple(its_layout) == layout and start not in counts and memory != b"":
            buffer = bytearray(memory) if isinstance(memory, bytes) else holder.extra(memory)
            data = torch.frombuffer(buffer, dtype=whole.dtype)
            whole[start : start + len(data)] = data
            counts[start] = len(data)
    if sum(counts.values()) != len(whole):
        raise ValueError(MISSING)
    return whole.as_strided(shape, strides)


def _joined_tensor(key: Any, team: Team) -> Any:
    return join(entries_of(key, team))
