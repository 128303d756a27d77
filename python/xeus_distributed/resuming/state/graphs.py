"""Tensors that come with an autograd graph, which no point can hold.

Most are a turn's leftovers. Whether a later backward pass needs one shows only as it arrives there.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from typing import Any

from ..errors import GraphIsGone


def watch(tensors: Iterable[Any]) -> list[Any]:
    """Returns a list that gets an item when a gradient reaches one of the tensors."""
    arrivals: list[Any] = []
    for tensor in tensors:
        tensor.grad_fn.register_prehook(lambda _: arrivals.append(None))
    return arrivals


def mark_as_cut_off(tensor: Any) -> None:
    """For a restored tensor, which would otherwise swallow its gradient."""
    torch = sys.modules["torch"]
    with torch.enable_grad():
        _cut().apply(tensor, torch.empty(0, requires_grad=True))


@functools.cache
def _cut() -> Any:
    class Cut(sys.modules["torch"].autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(context: Any, tensor: Any, _anchor: Any) -> Any:
            context.mark_dirty(tensor)
            return tensor

        @staticmethod
        def backward(*_: Any) -> None:
            raise GraphIsGone(
                "resume=on: a gradient has reached a tensor from a skipped turn, whose graph is gone. "
                "Run all cells again to go on from an earlier point"
            )

    return Cut
