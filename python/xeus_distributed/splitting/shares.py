"""Runs a module on one piece of a batch, forward and backward. The notebook and its helpers both use this."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _core
from ..transfer.garbage import collection_paused
from . import batch_norm, exchanges, guards, layouts, losses
from .exchanges import Exchange
from .layouts import Layout, Parts
from .transport.messages import Pass

_run_engine = torch.autograd.Variable._execution_engine.run_backward
batch_norm.install()
losses.install()


def call_module(module: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], function: Any = None) -> Any:
    """The module's hooks and its forward. A subclass's own `__call__` has run before the call was taken over.

    An adapter may give a function to call on the module in their place.
    """
    if function is not None:
        return function(module, *arguments, **keywords)
    return module._wrapped_call_impl(*arguments, **keywords)


def as_leaves(tensors: Sequence[Tensor], need_grad: Sequence[bool]) -> list[Tensor]:
    return [tensor.detach().requires_grad_(needs) for tensor, needs in zip(tensors, need_grad, strict=True)]


class Share:
    """One piece of one call, with a graph of its own that ends at the piece's inputs and the module's weights."""

    def __init__(
        self, module: Any, arguments: Layout, code: Sequence[Any], inputs: list[Tensor], sums: Collection[guards.Site]
    ) -> None:
        self.inputs, self._sums = inputs, sums
        self.arguments = layouts.put_together(arguments, inputs, code)
        self._call = functools.partial(call_module, module, *self.arguments)
        self.outputs: list[Tensor] = []
        self.reads: guards.Reads = {}

    def forward(
        self,
        exchange: Exchange | None,
        paths: _core.CodePaths | None = None,
        learns: bool = False,
        kept: Sequence[int] | None = None,
        vetted: set[int] | None = None,
    ) -> Parts:
        """Outputs that are not `kept` are left empty. With `vetted`, only those lines may be learnt."""
        # A collection would run finalizers, which are no part of the module's code.
        with (
            collection_paused(),
            exchanges.exchanging(exchange),
            losses.summing(self._sums),
            contextlib.ExitStack() as stack,
        ):
            self.reads = {} if paths is None else stack.enter_context(guards.noting_reads())
            result = guards.run_guarded(self._call, paths, learns, vetted)
        parts = self.parts = layouts.take_apart(result)
        if kept is not None:
            parts.tensors[:] = (
                output if index in kept else output.new_empty(0) for index, output in enumerate(parts.tensors)
            )
        self.outputs = parts.tensors
        return parts

    def backward(
        self,
        gradients: Sequence[Any],
        how: Pass,
        weights: list[Tensor],
        exchange: Exchange | None,
        paths: _core.CodePaths | None = None,
        learns: bool = False,
        so_far: Sequence[Any] = (),
    ) -> list[Any]:
        """The gradients of the inputs and then of the weights, or else those that were stopped at the held outputs.

        The weights' gradients are added to those `so_far`.
        """
        leaves = [*self.inputs, *weights]
        with (
            collection_paused(),
            # A guard sees only this thread.
            torch.autograd.set_multithreading_enabled(False),
            exchanges.exchanging(exchange),
            losses.summing(self._sums),
            without_hooks(weights),
            _without_gradients(leaves),
            holding(self.outputs, gradients, how.held) as stopped,
        ):
            for weight, gradient in zip(weights, so_far, strict=False):
                weight.grad = gradient
            if roots := roots_among(self.outputs, gradients):
                # Reentrant checkpointing gives `autograd.grad` no gradients for weights, so they are accumulated.
                ends, given = zip(*roots, strict=True)
                run = functools.partial(_run_engine, ends, given, how.keeps_graph, False, (), True, True)
                guards.run_guarded(run, paths, learns)
            return stopped if how.gives_held else [leaf.grad for leaf in leaves]


@contextlib.contextmanager
def requiring_grad(tensors: Sequence[Tensor], wanted: Sequence[bool]) -> Iterator[None]:
    changed = [tensor for tensor, needs in zip(tensors, wanted, strict=True) if tensor.requires_grad != needs]
    try:
        for tensor in changed:
            tensor.requires_grad = not tensor.requires_grad
        yield
    finally:
        for tensor in changed:
            tensor.requires_grad = not tensor.requires_grad


def has_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def roots_among(outputs: Sequence[Any], gradients: Sequence[Any]) -> list[tuple[Tensor, Tensor]]:
    pairs = zip(outputs, gradients, strict=True)
    return [
        (output, given) for output, given in pairs if given is not None and output is not None and output.requires_grad
    ]


@contextlib.contextmanager
def holding(outputs: Sequence[Tensor], gradients: Sequence[Any], held: list[int]) -> Iterator[list[Any]]:
    """In the block, a held output passes on only its own gradient. Gives the list of what arrives at each."""
    arrived: list[Any] = [None] * len(held)

    def hook_for(position: int, own: Tensor | None) -> Callable[[Any], Any]:
        def hook(gradient: Tensor | None) -> Tensor | None:
            arrived[position] = gradient
            return own if own is not None or gradient is None else torch.zeros_like(gradient)

        return hook

    with contextlib.ExitStack() as hooks:
        for position, index in enumerate(held):
            hooks.enter_context(outputs[index].register_hook(hook_for(position, gradients[index])))
        yield arrived


@contextlib.contextmanager
def without_hooks(weights: Sequence[Tensor]) -> Iterator[None]:
    """A weight's hooks have to see the whole batch's gradient, and see it once."""
    tables = (table for weight in weights for table in (weight._backward_hooks, weight._post_accumulate_grad_hooks))
    held = [(table, dict(table)) for table in tables if table]
    try:
        for table, _ in held:
            table.clear()
        yield
    finally:
        for table, hooks in held:
            table.update(hooks)


@contextlib.contextmanager
def _without_gradients(leaves: Sequence[Tensor]) -> Iterator[None]:
    held = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for leaf, gradient in zip(leaves, held, strict=True):
            leaf.grad = gradient


@contextlib.contextmanager
def on_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        if count != before:
            torch.set_num_threads(count)
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)
