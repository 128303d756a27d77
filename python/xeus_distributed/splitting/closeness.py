"""Whether two results are the same up to rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .transport import memory

OF_HALF_PRECISION = 0.1


def tolerance_for(tensors: Sequence[Tensor]) -> float:
    """The least precise type that the arithmetic may have used decides. A GPU's convolutions round float32 to TF32."""
    types = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
    if (
        torch.is_autocast_enabled("cpu")
        or torch.is_autocast_enabled("cuda")
        or any(dtype.itemsize < 4 for dtype in types)
    ):
        return OF_HALF_PRECISION
    if torch.float32 in types or not types:
        return 2e-2 if any(tensor.is_cuda for tensor in tensors) else 2e-3
    return 1e-6


def norm_of(tensor: Tensor) -> float:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return float(torch.linalg.vector_norm(tensor.detach(), dtype=wide))


def are_identical(first: Tensor, second: Tensor) -> bool:
    order = tuple(range(first.dim()))
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    return is_alike and torch.equal(memory.bytes_of(first, order), memory.bytes_of(second, order))


def are_close(expected: Any, found: Any, tolerance: float, least_norm: float = 0) -> bool:
    """`least_norm` is for values that are zero but for rounding, as the gradient of a bias before a BatchNorm is."""
    if expected is None or found is None:
        return expected is found
    if (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(expected, found)
    expected, found = memory.bare(expected), memory.bare(found)
    # A mask puts equal infinities or very large numbers into both, which would hide any difference elsewhere.
    is_masked = (expected == found) & (expected.abs() >= min(1e8, torch.finfo(expected.dtype).max / 2))
    expected, found = expected.masked_fill(is_masked, 0), found.masked_fill(is_masked, 0)
    return norm_of(expected - found) <= tolerance * max(norm_of(expected), least_norm)
