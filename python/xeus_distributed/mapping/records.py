"""A map's results as records in a file. Arrays lie beside the pickle, so a reader maps them and copies nothing.

A record is three 64-bit numbers (the size of its head, its whole size, and a checksum), its head, and its buffers, each
padded to 64 bytes. The head is a pickle of the record's facts, the pickle of its value, and the buffers' sizes.
"""

from __future__ import annotations

import io
import operator
import os
import pickle
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import _core
from ..common.kinds import instance_of

_NUMBERS = struct.Struct("<3Q")
_ALIGNMENT = 64
_LEAST_BUFFER = 1024


class JoinedArray:
    """Pickles as the array that `numpy.concatenate` would make, without making it."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self.parts = parts


class _Call(NamedTuple):
    """Pickles as the result of calling the function with the arguments."""

    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> Any:
        return tuple(self)


def array_of(tensor: Any) -> Any:
    """The tensor as a NumPy array. NumPy has no bfloat16 or float8, so those become integers of the same size."""
    torch, tensor = sys.modules["torch"], tensor.detach().cpu().resolve_conj().contiguous()
    if tensor.is_floating_point() and tensor.dtype not in (torch.float16, torch.float32, torch.float64):
        tensor = tensor.view(torch.int16 if tensor.element_size() == 2 else torch.int8)
    return tensor.numpy()


def tensor_from(array: Any, dtype: Any) -> _Call:
    return _Call(operator.methodcaller("view", dtype), (_Call(sys.modules["torch"].from_numpy, (array,)),))


class _Pickler(pickle.Pickler):
    """Collects large buffers beside the pickle, and writes a dense tensor as an array."""

    def __init__(self, stream: io.BytesIO) -> None:
        self.buffers: list[Sequence[Any]] = []
        """The pieces of each buffer."""
        joined: dict[int, Sequence[Any]] = {}
        buffers, self._joined = self.buffers, joined

        def keeps_inside(buffer: pickle.PickleBuffer) -> bool:
            pieces = joined.pop(id(buffer), None)
            if pieces is None and buffer.raw().nbytes < _LEAST_BUFFER:
                return True
            buffers.append([buffer.raw()] if pieces is None else pieces)
            return False

        super().__init__(stream, 5, buffer_callback=keeps_inside)

    def reducer_override(self, value: Any) -> Any:
        # torch's own pickling would take all that a view is a view of, and put it on the same GPU.
        if (
            instance_of(value, "torch", "Tensor")
            and not value.is_sparse
            and not instance_of(value, "torch.nn", "Parameter")
        ):
            return tuple(tensor_from(array_of(value), value.dtype))
        if type(value) is not JoinedArray:
            return NotImplemented
        numpy, first = sys.modules["numpy"], value.parts[0]
        stand_in = pickle.PickleBuffer(bytearray(1))
        self._joined[id(stand_in)] = [numpy.ascontiguousarray(part).reshape(-1).view("u1").data for part in value.parts]
        return numpy.ndarray, ((sum(map(len, value.parts)), *first.shape[1:]), first.dtype, stand_in)


def encode(facts: Any, value: Any, has_checksum: bool = True) -> list[Any]:
    """The pieces of one record."""
    pickler = _Pickler(stream := io.BytesIO())
    pickler.dump(value)
    sizes = [sum(piece.nbytes for piece in pieces) for pieces in pickler.buffers]
    head = pickle.dumps((facts, stream.getvalue(), sizes))
    pieces = [head, bytes(-(_NUMBERS.size + len(head)) % _ALIGNMENT)]
    for size, buffer_pieces in zip(sizes, pickler.buffers, strict=True):
        pieces += [*buffer_pieces, bytes(-size % _ALIGNMENT)]
    checksum = _checksum_of([head, *(buffer_pieces[0] for buffer_pieces in pickler.buffers)]) if has_checksum else 0
    return [_NUMBERS.pack(len(head), _NUMBERS.size + sum(map(len, pieces)), checksum), *pieces]


def _checksum_of(parts: Iterable[Any]) -> int:
    return sum(map(_core.hash_bytes, parts)) % 2**64


class PickledRecord(NamedTuple):
    """One record of a file. Its value stays pickled until `load` is called."""

    facts: Any
    stream: bytes
    buffers: list[memoryview]

    def load(self) -> Any:
        return pickle.loads(self.stream, buffers=self.buffers)


def read(path: str, checks: bool = False) -> Iterator[PickledRecord]:
    """Ends at a record that was cut short. With `checks` it also ends at a damaged one."""
    rest = memoryview(_core.Mapping(path) if os.path.getsize(path) else b"")
    while len(rest) >= _NUMBERS.size:
        head_size, size, checksum = _NUMBERS.unpack_from(rest)
        if not _NUMBERS.size + head_size <= size <= len(rest):
            return
        head, buffers = rest[_NUMBERS.size : (start := _NUMBERS.size + head_size)], []
        try:
            facts, stream, sizes = pickle.loads(head)
        except Exception:
            # Unpickling damaged bytes can raise anything. The records before this one are still good.
            return
        for length in sizes:
            start += -start % _ALIGNMENT
            buffers.append(rest[start : (start := start + length)])
        if checks and _checksum_of([head, *buffers]) != checksum:
            return
        yield PickledRecord(facts, stream, buffers)
        rest = rest[size:]
