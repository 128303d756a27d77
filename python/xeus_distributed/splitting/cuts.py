"""Cuts tensors by rows, and joins the pieces."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .errors import Unshared
from .transport import memory

Dims = list[int | None]
"""For each tensor, the dimension that has the rows, or None if every piece has the same tensor."""
_MOST_CANDIDATES = 6


def rows_in(tensors: Sequence[Tensor], axis: int) -> int:
    """The first tensor that has the dimension sets the number of rows."""
    return next((tensor.shape[axis] for tensor in tensors if tensor.dim() > axis), 0)


def packed_starts(positions: Any) -> list[int] | None:
    """Where the sequences start, if the positions are those of several that stand in one row without padding."""
    if not isinstance(positions, Tensor) or positions.dim() != 2 or len(positions) != 1:
        return None
    starts: list[int] = (positions[0] == 0).nonzero()[:, 0].tolist()
    return starts if len(starts) > 1 and starts[0] == 0 else None


def candidates(tensors: Sequence[Tensor], axes: Sequence[int]) -> list[Dims]:
    """The likeliest ways to cut them. A size can equal the number of rows by chance, so only a check can tell."""
    found: list[Dims] = []
    for axis in axes:
        if (rows := rows_in(tensors, axis)) < 2:
            continue
        lead = next(tensor for tensor in tensors if tensor.dim() > axis)
        choices: list[Dims] = []
        for tensor in tensors:
            dims = sorted(
                (dim for dim, size in enumerate(tensor.shape[:2]) if size == rows), key=lambda dim: dim != axis
            )
            choices.append([axis] if tensor is lead else [*dims[:1], None, *dims[1:]])
        found += map(list, itertools.islice(itertools.product(*choices), _MOST_CANDIDATES))
    return found


def sizes_for(tensors: Sequence[Tensor], dims: Dims, pieces: int, starts: list[int] | None = None) -> list[int]:
    """The notebook's piece is first, and never the larger. Packed sequences are cut only at one of their `starts`."""
    rows = next(tensor.shape[dim] for tensor, dim in zip(tensors, dims, strict=True) if dim is not None)
    if starts is not None:
        ends = {min(starts[1:], key=lambda start: abs(start * pieces - rows * piece)) for piece in range(1, pieces)}
        return [end - start for start, end in itertools.pairwise([0, *sorted(ends), rows])]
    pieces = min(pieces, rows)
    return [(rows + index) // pieces for index in range(pieces)]


def cut(tensors: Sequence[Tensor], dims: Dims, sizes: list[int]) -> list[list[Tensor]]:
    """Each piece's tensors."""
    columns = [
        [tensor] * len(sizes) if dim is None else [memory.dense(part) for part in tensor.split(sizes, dim)]
        for tensor, dim in zip(tensors, dims, strict=True)
    ]
    return [[column[index] for column in columns] for index in range(len(sizes))]


def cut_gradients(gradients: Sequence[Any], dims: Dims, sizes: list[list[int]]) -> list[list[Any]]:
    """Each piece's gradients of its outputs. `sizes` has each piece's length of each output.

    The gradient of an output that all pieces have goes to the first piece. The others get zeros for it, so that all
    pass through the same exchanges.
    """
    pieces: list[list[Any]] = [[None] * len(gradients) for _ in sizes]
    for index, (gradient, dim) in enumerate(zip(gradients, dims, strict=True)):
        if gradient is not None:
            if dim is None:
                parts = [gradient, *(torch.zeros_like(gradient) for _ in sizes[1:])]
            else:
                parts = gradient.split([of_piece[index] for of_piece in sizes], dim)
            for piece, part in zip(pieces, parts, strict=True):
                piece[index] = part
    return pieces


def lengths_of(outputs: Sequence[Tensor], dims: Dims) -> list[int]:
    return [0 if dim is None else output.shape[dim] for output, dim in zip(outputs, dims, strict=True)]


def join(parts: Sequence[Tensor], dim: int | None) -> Tensor:
    """The result has the first part's order in memory, since the caller may take views of it."""
    first = parts[0]
    shapes = {(part.dtype, *(-1 if axis == dim else size for axis, size in enumerate(part.shape))) for part in parts}
    if len(shapes) > 1 or (dim is not None and dim >= first.dim()):
        raise Unshared("the shapes of its outputs depend on which rows it gets", may_pass=True)
    if dim is None:
        return first.clone()
    order = memory.order_of(first)
    joined = torch.cat([part.permute(order) for part in parts], order.index(dim))
    return joined.permute([order.index(axis) for axis in range(first.dim())])


def join_gradients(parts: Sequence[Any], dim: int | None, lengths: Sequence[int]) -> Tensor | None:
    """Adds up the parts of what was not cut. A piece that gave no gradient counts as zeros."""
    given = [part for part in parts if part is not None]
    if not given:
        return None
    if dim is None:
        return sum(given[1:], given[0])
    shape = list(given[0].shape)
    return torch.cat(
        [
            given[0].new_zeros([*shape[:dim], length, *shape[dim + 1 :]]) if part is None else part
            for part, length in zip(parts, lengths, strict=True)
        ],
        dim,
    )
