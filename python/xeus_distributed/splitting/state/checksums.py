"""Checksums of tensors, computed where the tensors are. A tensor's `_version` misses fused and `.data` writes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ... import _core
from ..transport import memory

_COLUMNS = 1021
"""A prime, so that no permutation of a matrix's rows or columns keeps both the row sums and the column sums."""
_ODD = 0x2545F4914F6CDD1D


def of(tensors: Sequence[Tensor]) -> list[int]:
    on_gpu = iter(_on_gpu([tensor for tensor in tensors if tensor.is_cuda]))
    return [next(on_gpu) if tensor.is_cuda else _on_cpu(tensor) for tensor in tensors]


def _on_cpu(tensor: Tensor) -> int:
    flat = tensor if tensor.is_contiguous() else memory.bytes_of(tensor)
    return _core.hash_bytes(memory.buffer_of(flat))


def _on_gpu(tensors: Sequence[Tensor]) -> list[int]:
    """Reads each tensor twice and copies none. The host waits once for all of them."""
    if not tensors:
        return []
    summaries = [_summary_of(memory.bytes_of(tensor)) for tensor in tensors]
    words = torch.cat([part for summary in summaries for part in summary])
    lengths = torch.tensor([sum(map(len, summary)) for summary in summaries]).to(memory.device_of(words))
    ends = lengths.cumsum(0)
    places = torch.ones_like(words).cumsum(0) - (ends - lengths).repeat_interleave(lengths, output_size=len(words))
    mixed = words + places * _ODD
    for _ in range(2):
        mixed = (mixed ^ (mixed >> 32)) * _ODD
    totals = torch.cat([ends.new_zeros(1), mixed.cumsum(0)])
    sums: list[int] = (totals[ends] - totals[ends - lengths]).to("cpu").tolist()
    return sums


def _summary_of(data: Tensor) -> list[Tensor]:
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) // 8 * 8
    words = data[:whole].view(torch.int64)
    rows = len(words) // _COLUMNS if len(words) > 4 * _COLUMNS else 0
    matrix = words[: rows * _COLUMNS].view(rows, _COLUMNS)
    parts = [matrix.sum(0), matrix.sum(1), words[rows * _COLUMNS :]] if rows else [words]
    return parts if whole == len(data) else [*parts, data[whole:].long()]
