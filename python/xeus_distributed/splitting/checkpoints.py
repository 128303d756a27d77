"""Shared calls inside `torch.utils.checkpoint`, which runs them again during the backward pass."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import exchanges
from .calls import SharedCall
from .transport.messages import Pass


class Deferred:
    """A shared call that has dropped its graph. Its backward pass uses the graph of the checkpoint's second run."""

    def __init__(self, first: SharedCall) -> None:
        first.drop_graphs()
        self._first, self._marker, self._task = first, save_marker(), -1
        self.again: SharedCall | None = None

    def backward(self, gradients: Sequence[Any], how: Pass) -> list[Any]:
        if self._task != (task := torch._C._current_graph_task_id()):
            self._task = task
            # Reading a saved tensor is what makes the checkpoint run again.
            _ = self._marker.grad_fn.saved_tensors
        call = self.again or self._first
        if not how.gives_held:
            self.again = None
        return call.backward(gradients, how)


class _Marker(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, empty: Tensor) -> Tensor:
        context.save_for_backward(empty)
        return empty.clone()


def save_marker() -> Tensor:
    """Saves one empty tensor, which is all that a checkpoint sees of a shared call in either of its runs."""
    return _Marker.apply(torch.empty(0, requires_grad=True))


def hidden() -> contextlib.AbstractContextManager[None]:
    """In the block, a checkpoint does not see what is saved for the backward pass."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


class Tape:
    """Which of the calls in one checkpoint were shared. Its second run has to save the same tensors as its first."""

    def __init__(self) -> None:
        self.shared: dict[tuple[int, int], Callable[[], Deferred | None]] = {}
        self.is_repeating = False
        self._calls = collections.Counter[int]()

    def place_of_next(self, module: Any) -> tuple[int, int]:
        self._calls[id(module)] += 1
        return id(module), self._calls[id(module)]

    @contextlib.contextmanager
    def running(self, is_repeating: bool) -> Iterator[None]:
        self.is_repeating = is_repeating
        self._calls.clear()
        tapes.append(self)
        try:
            yield
        finally:
            tapes.remove(self)


tapes: list[Tape] = []
"""The tapes of the checkpoints that are running, the innermost last."""


def name_of_generator() -> str:
    """Newer versions of torch keep the first name only as a wrapper, which `checkpoint` does not call."""
    name = "_checkpoint_without_reentrant_generator"
    return f"{name}_impl" if hasattr(torch.utils.checkpoint, f"{name}_impl") else name


def with_tapes(steps_of_checkpoint: Callable[..., Iterator[None]]) -> Callable[..., Iterator[None]]:
    """Wraps the generator that `checkpoint` runs around its function when it is not reentrant."""

    def steps(function: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[None]:
        if torch.compiler.is_compiling() or exchanges.is_in_piece():
            return steps_of_checkpoint(function, *arguments, **options)
        return taped(function, *arguments, **options)

    def taped(function: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[None]:
        tape = Tape()

        def again(*inputs: Any, **keywords: Any) -> Any:
            with tape.running(is_repeating=True):
                return function(*inputs, **keywords)

        with tape.running(is_repeating=False):
            yield from steps_of_checkpoint(again, *arguments, **options)

    return steps


def may_run_again() -> bool:
    """Whether a checkpoint may run the present call again, or is doing so.

    A reentrant checkpoint runs its function inside an autograd function's forward, where forward mode is off.
    """
    is_in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return bool(tapes) or is_in_function or exchanges.is_in_backward()


def has_other_hooks() -> bool:
    """Whether something besides a checkpoint, such as `save_on_cpu`, takes what is saved for the backward pass."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return not tapes
