"""Scans small tensors a column at a time, which takes a third as long as pickling each."""

from __future__ import annotations

import collections
import itertools
import operator
from typing import Any

import torch

from ... import _core
from .tensors import CPU, SMALL, is_dense, is_only_data

_Storage = torch.UntypedStorage


def scan(tensors: list[Any], scanner: Any) -> list[Any]:
    """Scans the simple tensors, and returns the tensors that have to be pickled after all."""
    are_data = list(map(is_only_data, tensors))
    storages: list[Any] = [
        tensor.untyped_storage() if is_data or is_dense(tensor) else None
        for tensor, is_data in zip(tensors, are_data, strict=True)
    ]
    # Results are linked by position, so the order must not depend on which tensors are on a GPU.
    scanner.note_objects([storage for storage in storages if storage is not None])
    findings, uses = scanner.findings, collections.Counter(map(id, storages))
    shared = findings.storages | {address for address, count in uses.items() if count > 1}
    are_simple = [
        is_data and storage.device == CPU and 0 < storage.nbytes() <= SMALL and id(storage) not in shared
        for is_data, storage in zip(are_data, storages, strict=True)
    ]
    simple, storages = list(itertools.compress(tensors, are_simple)), list(itertools.compress(storages, are_simple))
    starts, sizes = list(map(_Storage.data_ptr, storages)), list(map(_Storage.nbytes, storages))
    findings.storages.update(map(id, storages))
    findings.regions += zip(starts, map(operator.add, starts, sizes), storages, strict=True)
    findings.size += sum(sizes)
    if not scanner.only_findings:
        # Ranks compare these digests. `hash` is the same in every process only for numbers and tuples of numbers.
        dtypes = list(map(operator.attrgetter("dtype"), simple))
        number_of = {dtype: _core.hash_bytes(str(dtype).encode()) for dtype in set(dtypes)}
        contents = zip(
            map(number_of.get, dtypes),
            map(operator.attrgetter("shape"), simple),
            map(torch.Tensor.stride, simple),
            map(torch.Tensor.storage_offset, simple),
            map(_core.hash_bytes, map(_core.read_memory, starts, sizes)),
            strict=True,
        )
        scanner.dump((bytes(are_simple), hash(tuple(map(hash, contents)))))
    return list(itertools.compress(tensors, map(operator.not_, are_simple)))
