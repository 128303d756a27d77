"""Notices training that no torch optimizer does, such as fastai's, or `weight -= rate * weight.grad`."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any, Protocol

from ...transfer.fingerprints import samples
from .. import gpu_work
from .trained import Trained

_PROBES = 4
_SPARE_PASSES = 32


class Clock(Protocol):
    """What counts a cell's steps, and saves between them."""

    def may_count_passes(self) -> bool: ...

    def before_pass(self) -> None: ...

    def count_passes(self, passes: int, /) -> None: ...


class HandUpdates:
    """Counts the steps of a loop that updates its weights without a torch optimizer.

    A backward pass counts as a step once the weights are seen to change between two passes.
    """

    def __init__(self, clock: Clock, trained: Trained) -> None:
        self._clock, self._trained = clock, trained
        self.begin_cell()

    def begin_cell(self) -> None:
        self._steps_before = self._passes_since_step = self._passes_of_a_step = 0
        self._forget_passes()

    def _forget_passes(self) -> None:
        self._leaves: list[weakref.ref[Any]] = []
        self._samples: list[int] = []
        self._passes = 0
        self._next_look_at = 0.0
        self._is_training = self._is_in_pass = False

    def after_optimizer_step(self, steps: int) -> None:
        """Another training may follow, so passes are watched again once far more have come than a step has had."""
        if (most := 4 * self._passes_since_step + _SPARE_PASSES) > self._passes_of_a_step:
            self._passes_of_a_step = most
        self._steps_before, self._passes_since_step = steps, 0
        if self._passes:
            self._forget_passes()

    def wants_next_pass(self) -> bool:
        """Whether to watch the coming backward pass. One inside another, as checkpointing makes, is not watched."""
        self._passes_since_step += 1
        if self._passes_since_step <= self._passes_of_a_step:
            return False
        return self._clock.may_count_passes() and not self._is_in_pass and not gpu_work.is_capturing()

    def before_backward(self, roots: Iterable[Any], frame: FrameType) -> None:
        began_at = time.monotonic()
        is_new_model = bool(self._leaves) and not getattr(self._leaves[0](), "requires_grad", False)
        if self._is_training:
            self._clock.before_pass()
        if began_at >= self._next_look_at or is_new_model or self._passes < 2:
            self.check(frame)
            leaves = _leaves_under(roots)
            self._leaves = list(map(weakref.ref, leaves))
            if self._is_training:
                self._trained.note_stepped(leaves, frame)
                self._trained.after_step(frame)
            else:
                self._samples = self._sample()
            self._next_look_at = began_at + 100 * (time.monotonic() - began_at)

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        self._is_in_pass = True
        try:
            yield
        finally:
            self._is_in_pass = False
        self._passes += 1
        if self._is_training and self._clock.may_count_passes():
            self._trained.is_unsaved = True
            self._clock.count_passes(self._steps_before + self._passes)

    def check(self, frame: FrameType) -> None:
        """Looks whether the weights have changed since they last took part in a pass."""
        living = [leaf for reference in self._leaves if (leaf := reference()) is not None]
        if self._is_training or not living or not self._clock.may_count_passes():
            return
        if any(0 != now != before != 0 for now, before in zip(self._sample(), self._samples, strict=True)):
            self._is_training = True
            self._trained.note_stepped(living, frame)
            self._trained.after_step(frame)
            self._clock.count_passes(self._steps_before + self._passes)

    def _sample(self) -> list[int]:
        probes = (reference() for reference in self._leaves[:: len(self._leaves) // _PROBES + 1])
        return [0 if probe is None else samples.of_tensor(probe) for probe in probes]


def _leaves_under(roots: Iterable[Any]) -> list[Any]:
    """The tensors that a backward pass from `roots` gives gradients to, the nearest first."""
    pending = [node for root in roots if (node := getattr(root, "grad_fn", None)) is not None]
    seen, leaves = set(pending), []
    for node in pending:
        if (leaf := getattr(node, "variable", None)) is not None:
            leaves.append(leaf)
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)
    return leaves
