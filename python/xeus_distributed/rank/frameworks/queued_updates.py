"""Under NCCL a rank goes on to its next batch while the GPU still waits for the gradients of its last update.

If a peer is lost just then, the GPU has the state from before that update, and the host has counted it. So a rank is
never more than one update ahead, and a save or a rescue takes that one back.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...common.kinds import has_class_named
from .. import gpu_work


class _Update(NamedTuple):
    """An optimizer's update that is queued on the GPU, and may not have run yet."""

    has_gradients: Any
    """The event after the work that the update is queued behind."""
    optimizer: weakref.ref[Any]
    weights: list[int]
    """The ids of the weights that have a gradient."""


_next: _Update | None = None
_queued: _Update | None = None
_have_stepped: weakref.WeakSet[Any] = weakref.WeakSet()


def before_update(optimizer: Any) -> None:
    global _next, _queued
    if (cuda := gpu_work.cuda_in_use()) is None or gpu_work.is_capturing():
        return
    if _queued is not None:
        gpu_work.wait_for_event(_queued.has_gradients)
    _next, _queued, event = None, None, cuda.current_stream().record_event()
    if optimizer in _have_stepped and not has_class_named(optimizer, "Optimizer8bit"):
        weights = [
            id(weight) for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None
        ]
        _next = _Update(event, weakref.ref(optimizer), weights)
    else:
        # The first update makes the optimizer's state, which cannot be taken back. bitsandbytes waits for the GPU after
        # each weight anyway, where nothing could interrupt it.
        gpu_work.wait_for_event(event)
        _have_stepped.add(optimizer)


def after_update() -> None:
    global _next, _queued
    _next, _queued = None, _next or _queued


def _stuck_update() -> _Update | None:
    # After a fault on the device, every call to CUDA raises.
    with contextlib.suppress(RuntimeError), gpu_work.outside_captures() as may_ask:
        return _queued if may_ask and _queued is not None and not _queued.has_gradients.query() else None
    return None


def _add_to_step_counts(update: _Update, steps: int) -> None:
    """Most optimizers count their steps on the host, and those that count on the GPU are stuck with the rest."""
    stepped = set(update.weights)
    for weight, state in list(getattr(update.optimizer(), "state", {}).items()):
        if id(weight) in stepped and "step" in state and not getattr(state["step"], "is_cuda", False):
            state["step"] += steps


@contextlib.contextmanager
def taken_back() -> Iterator[bool]:
    """For a save. Gives whether an update is stuck. If so, the optimizer's step counts leave it out in the block."""
    if (update := _stuck_update()) is not None:
        _add_to_step_counts(update, -1)
    try:
        yield update is not None
    finally:
        if update is not None and update is _queued:
            _add_to_step_counts(update, 1)


def take_back_for_good() -> None:
    """Before an abort, after which the GPU's state is put back."""
    global _queued
    if (update := _stuck_update()) is not None:
        _add_to_step_counts(update, -1)
    _queued = None
