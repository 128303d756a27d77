"""How a run's outputs hang together, in its graph and in memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..errors import Unshared
from ..transport import memory


def upstream_of(outputs: Sequence[Tensor], known_leaves: set[int]) -> list[list[int]]:
    """For each output, the nearest other outputs that its gradient flows through. Leaves are known by their memory."""
    by_edge = {(output.grad_fn, output.output_nr): index for index, output in enumerate(outputs) if output.grad_fn}
    found = []
    for output in outputs:
        pending, seen, upstream = [output.grad_fn] if output.grad_fn else [], set(), set()
        while pending:
            node = pending.pop()
            if hasattr(node, "variable") and memory.address_of(node.variable) not in known_leaves:
                raise Unshared("it trains a tensor that neither it nor its globals hold")
            for edge in node.next_functions:
                if edge in by_edge:
                    upstream.add(by_edge[edge])
                elif edge[0] is not None and edge[0] not in seen:
                    seen.add(edge[0])
                    pending.append(edge[0])
        found.append(sorted(upstream))
    return found


def refuse_aliases(outputs: Sequence[Tensor], others: Sequence[Tensor]) -> None:
    """Joined outputs have memory of their own, so a write to one would no longer show in the other."""
    filled = sorted((output for output in outputs if output.numel()), key=memory.address_of)
    if not {memory.address_of(other) for other in others if other.numel()}.isdisjoint(map(memory.address_of, filled)):
        raise Unshared("it returns one of its inputs or weights")
    for _, group in itertools.groupby(filled, memory.address_of):
        if len(views := list(group)) > 1 and _overlap(views):
            raise Unshared("one of its outputs is a view of another")


def _overlap(views: list[Tensor]) -> bool:
    if len({view.dtype for view in views}) > 1:
        return True
    taken = views[0].new_zeros(views[0].untyped_storage().nbytes() // views[0].itemsize, dtype=torch.bool)
    for view in views:
        if (part := taken.as_strided(view.shape, view.stride(), view.storage_offset())).any():
            return True
        part.fill_(True)
    return False
