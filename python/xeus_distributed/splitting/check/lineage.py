"""Follows which tensors come from a batch's rows, to find a single number of the whole batch that reaches an output.

Changing rows cannot show this where all rows of the checked batch agree, as in `lengths.max()` or `mask.any()`.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..guards import Site
from ..transport import memory
from ..weighing import tensors_in


class _Origin(enum.IntEnum):
    ELSEWHERE = 0
    ROWS = 1
    SELECTED = 2
    """Rows that the data has chosen, as for an expert. There may be just one."""
    POOLED = 3


def _memory_of(tensor: Tensor) -> StorageWeakRef:
    """A key for the tensor's memory.

    An address would not do: `torch.tensor(0)` may get that of a freed result, and no operator shows it.
    """
    return StorageWeakRef(tensor.untyped_storage())


class Lineage:
    """Knows of each tensor's memory whether it holds rows of the batch, one number pooled from them, or neither."""

    def __init__(self, cut_inputs: Iterable[Tensor]) -> None:
        self._origins = {_memory_of(tensor): _Origin.ROWS for tensor in cut_inputs}
        self._sums: dict[StorageWeakRef, frozenset[Site]] = {}
        """For each single number, the places of the sums over rows that it was computed from."""

    def _origin_of(self, tensor: Tensor) -> _Origin:
        if not memory.is_ordinary(tensor) or not tensor.numel():
            return _Origin.ELSEWHERE
        origin = self._origins.get(_memory_of(tensor), _Origin.ELSEWHERE)
        is_one_number = all(size == 1 or not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return _Origin.POOLED if origin is _Origin.ROWS and is_one_number else origin

    def note(self, operator: Any, arguments: Any, options: Any, results: Sequence[Tensor]) -> None:
        name = operator.overloadpacket.__name__
        takes_only_a_form = name.startswith("new") or name.endswith("like")
        sources = [] if takes_only_a_form else list(tensors_in((*arguments, *options.values())))
        origin = max(map(self._origin_of, sources), default=_Origin.ELSEWHERE)
        is_selection = torch.Tag.dynamic_output_shape in operator.tags and name != "index"
        is_selection |= name == "index" and any(source.dtype is torch.bool for source in sources[1:])
        if origin is _Origin.ROWS and (is_selection or name.endswith("pack_padded_sequence")):
            origin = _Origin.SELECTED
        sums = frozenset[Site]().union(*map(self.sums_in, sources))
        # A number beside a larger result is for the operator's backward pass, as the seed of attention's dropout is.
        of_a_number = _Origin.POOLED if all(result.numel() == 1 for result in results) else _Origin.ELSEWHERE
        for result in results:
            self._sums[_memory_of(result)] = sums if result.numel() == 1 else frozenset()
            # A sum or a mean is one number too, and a later operator may broadcast it.
            is_reduced = origin is _Origin.ROWS and result.numel() == 1
            self._origins[_memory_of(result)] = of_a_number if is_reduced else origin

    def note_sum(self, site: Site, result: Tensor) -> None:
        if self.is_pooled(result):
            self._sums[_memory_of(result)] = self.sums_in(result) or frozenset([site])

    def sums_in(self, tensor: Tensor) -> frozenset[Site]:
        return self._sums.get(_memory_of(tensor), frozenset()) if self.is_pooled(tensor) else frozenset()

    def has_rows(self, tensor: Tensor) -> bool:
        return self._origin_of(tensor) is _Origin.ROWS

    def forget(self, results: Sequence[Tensor]) -> None:
        self._origins.update((_memory_of(result), _Origin.ELSEWHERE) for result in results)

    def is_pooled(self, tensor: Tensor) -> bool:
        return self._origin_of(tensor) is _Origin.POOLED
