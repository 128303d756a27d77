"""Arrays and tensors that share memory go on sharing it, also where a turn has made one of them."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from ...transfer.frameworks.numpy import bounds_of
from ...transfer.regions import Block, SharedBlocks
from ..errors import ResumeError
from . import bulk


def _bounds(value: Any) -> tuple[int, int] | None:
    """None for anything but numbers in this process's own memory."""
    if bulk.is_storage(value):
        is_own = value.device.type == "cpu" and value.nbytes()
        return (value.data_ptr(), value.data_ptr() + value.nbytes()) if is_own else None
    return bounds_of(value) if bulk.is_array(value) and value.size and not value.dtype.hasobject else None


class Views:
    """Finds by their addresses the arrays and storages that overlap, and pickles a new one as a view."""

    def __init__(self, values: Iterable[Any], old: set[int]) -> None:
        """`old` has the ids of the values that a later run is sure to have."""
        self._old = old
        self._blocks = SharedBlocks((*bounds, value) for value in values if (bounds := _bounds(value)))
        self._largest_old: dict[int, Any] = {}

    def reduce(self, value: Any) -> Any:
        is_plain = bulk.is_storage(value) or (bulk.is_array(value) and type(value) is sys.modules["numpy"].ndarray)
        if not is_plain or (bounds := _bounds(value)) is None or (found := self._holder_of(value, *bounds)) is None:
            return NotImplemented
        holder, start, end = found
        if bulk.is_storage(value):
            return _storage_in, (holder, end - start, bounds[0] - start, value.nbytes())
        layout = value.shape, value.dtype, value.ctypes.data - start, value.strides
        return _array_in, (holder, end - start, *layout, value.flags.writeable)

    def _holder_of(self, value: Any, start: int, end: int) -> tuple[Any, int, int] | None:
        """An old value whose memory has the range, or else a block of new values. It comes with its own range."""
        block, base = self._blocks.around(start, end), getattr(value, "base", None)
        if block is not None and id(block) not in self._largest_old:
            old = (owner for owner in block.owners if id(owner) in self._old)
            self._largest_old[id(block)] = max(old, key=bulk.size_of, default=None)
        # An array inside a table is in no block, since the table is read as a whole.
        for holder in (base if id(base) in self._old else None, self._largest_old.get(id(block))):
            if (bounds := _bounds(holder)) and bounds[0] <= start and end <= bounds[1]:
                return holder, *bounds
        return None if block is None else (block, block.start, block.end)


def _memory_of(holder: Any, size: int) -> Any:
    if isinstance(holder, bytearray):
        return holder
    if (bounds := _bounds(holder)) is None or bounds[1] - bounds[0] != size:
        raise ResumeError("an array or tensor of which the loop has kept a view has another size")
    return Block(*bounds, [holder]).memory()


def _array_in(holder: Any, size: int, shape: Any, dtype: Any, offset: int, strides: Any, is_writable: bool) -> Any:
    array = import_module("numpy").ndarray(shape, dtype, _memory_of(holder, size), offset, strides)
    array.flags.writeable = is_writable
    return array


def _storage_in(holder: Any, size: int, offset: int, count: int) -> Any:
    torch = import_module("torch")
    return torch.frombuffer(_memory_of(holder, size), dtype=torch.uint8, count=count, offset=offset).untyped_storage()
