"""Whether two results are the same up to rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .transport import memory

OF_HALF_PRECISION = 0.1


def tolerance_for(tensors: Sequence[Tensor]) -> float:
    """By the least precise type that the arithmetic may have used. A GPU rounds float32 to TF32 in convolutions."""
    types = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda") or any(one.itemsize < 4 for one in types):
        return OF_HALF_PRECISION
    if torch.float32 in types or not types:
        return 2e-2 if any(tensor.is_cuda for tensor in tensors) else 2e-3
    return 1e-6


def norm_of(tensor: Tensor) -> float:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return float(torch.linalg.vector_norm(tensor.detach(), dtype=wide))


def are_identical(one: Tensor, other: Tensor) -> bool:
    order = tuple(range(one.dim()))
    is_alike = (one.shape, one.dtype) == (other.shape, other.dtype)
    return is_alike and torch.equal(memory.bytes_of(one, order), memory.bytes_of(other, order))


def are_close(one: Any, other: Any, tolerance: float, least_norm: float = 0) -> bool:
    """`least_norm` is for values that are zero but for rounding, as the gradient of a bias before a BatchNorm is."""
    if one is None or other is None:
        return one is other
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if not (one.is_floating_point() or one.is_complex()):
        return torch.equal(one, other)
    one, other = memory.bare(one), memory.bare(other)
    # A mask puts equal infinities or very large numbers into both, which would hide any difference elsewhere.
    is_masked = (one == other) & (one.abs() >= min(1e8, torch.finfo(one.dtype).max / 2))
    one, other = one.masked_fill(is_masked, 0), other.masked_fill(is_masked, 0)
    return norm_of(one - other) <= tolerance * max(norm_of(one), least_norm)
