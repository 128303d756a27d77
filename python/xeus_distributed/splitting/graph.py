"""Puts a shared call into the user's autograd graph.

One node stands for the whole call, with the inputs and the weights as its inputs. Each output has a node of its own
before it, which keeps the call alive until that output has had its backward pass, as saved tensors would be.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .transport.messages import Pass

Backward = Callable[[Sequence[Any], Pass], list[Any]]
_FREED = (
    "Trying to backward through the graph a second time, after its saved values have been freed. "
    "Give the first backward() or autograd.grad() retain_graph=True."
)
_running_passes: list[bool] = []
"""For each backward pass that is running, its `retain_graph`."""


class _Watcher:
    """Tells whether the user looks at an output's gradient, through a hook, `retain_grad` or `autograd.grad`."""

    def __init__(self, output: Tensor) -> None:
        # Registering a hook makes the tensor's table of hooks, which outlives the tensor as the hooks do.
        output.register_hook(lambda _: None).remove()
        self._output, self._hooks, self.is_asked_for = weakref.ref(output), output._backward_hooks, False

    def is_watching(self) -> bool:
        output = self._output()
        return self.is_asked_for or bool(self._hooks) or (output is not None and output.retains_grad)


class _AttachedCall:
    """What the nodes of one shared call have in common: its backward function, and how its outputs are linked."""

    def __init__(self, backward: Backward, upstream: list[list[int]]) -> None:
        self.backward, self.upstream = backward, upstream
        self.inner = sorted({index for indices in upstream for index in indices})
        """The outputs that other outputs were computed from, such as features beside logits."""
        self.watchers: list[_Watcher] = []
        self._task, self._is_watched = -1, False

    def is_watched(self) -> bool:
        """Whether the user looks at an inner output's gradient, which then has to pass through the user's graph."""
        if self._task != (task := torch._C._current_graph_task_id()):
            self._task, self._is_watched = task, any(watcher.is_watching() for watcher in self.watchers)
        return self._is_watched


def _keeps_graph() -> bool:
    """Whether the running pass keeps its graph.

    In doubt it does, which costs only memory: for a pass that began after the cell, or beside one that keeps it.
    """
    return not _running_passes or any(_running_passes)


class _Whole(torch.autograd.Function):
    """The node for the whole call, whose backward pass runs all shares'. Its results are only placeholders."""

    @staticmethod
    def forward(context: Any, outputs: list[Tensor], _anchor: Tensor, *sources: Tensor) -> tuple[Tensor, ...]:
        context.set_materialize_grads(False)
        context.call, context.sources = None, len(sources)
        return tuple(output.new_empty(()).expand(output.shape) for output in outputs)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        call, context.call = context.call, None
        if all(gradient is None for gradient in gradients):
            return (None,) * (2 + context.sources)
        how = Pass(call.inner if call.is_watched() else [], gives_held=False, keeps_graph=_keeps_graph())
        return None, None, *call.backward(gradients, how)


class _Output(torch.autograd.Function):
    """The node for one output. It holds the call until that output has had its backward pass."""

    @staticmethod
    def forward(
        context: Any, call: _AttachedCall, outputs: list[Tensor], index: int, _place: Tensor, *_upstream: Tensor
    ) -> Tensor:
        context.set_materialize_grads(False)
        context.call, context.index, context.upstream = call, index, call.upstream[index]
        return outputs[index].detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Any, ...]:
        call, handed_on = context.call, [None] * len(context.upstream)
        if gradient is not None:
            if call is None:
                raise RuntimeError(_FREED)
            context.whole.call = call
            if context.upstream and call.is_watched():
                gradients = [gradient if index == context.index else None for index in range(len(call.upstream))]
                handed_on = call.backward(gradients, Pass(context.upstream, gives_held=True, keeps_graph=True))
        if not _keeps_graph():
            context.call = None
        return None, None, None, gradient, *handed_on


def attach(
    backward: Backward,
    sources: Sequence[Tensor],
    outputs: list[Tensor],
    need_grad: list[bool],
    upstream: list[list[int]],
) -> list[Tensor]:
    """The outputs with a graph, in which `backward` gives the gradients of the sources."""
    call, attached = _AttachedCall(backward, upstream), dict[int, Tensor]()
    # An output may need a gradient although no source does, as under transformers' `enable_input_require_grads`.
    places = _Whole.apply(outputs, outputs[0].new_empty(0, dtype=torch.float32, requires_grad=True), *sources)
    pending = [index for index, needs in enumerate(need_grad) if needs]
    for index in pending:
        if not attached.keys() >= set(upstream[index]):
            pending.append(index)
            continue
        output = attached[index] = _Output.apply(
            call, outputs, index, places[index], *(attached[earlier] for earlier in upstream[index])
        )
        output.grad_fn.whole = places[index].grad_fn
        if index in call.inner:
            output.grad_fn.watcher = _Watcher(output)
            call.watchers.append(output.grad_fn.watcher)
    return [attached.get(index, output) for index, output in enumerate(outputs)]


def run_pass(run_engine: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Runs autograd's engine, and notes what a node cannot ask: whether the graph is kept, and for which gradients."""
    __tracebackhide__ = True
    for wanted in arguments[4] if len(arguments) > 4 else options.get("inputs", ()):
        node = wanted.grad_fn if isinstance(wanted, Tensor) else wanted.node
        if isinstance(watcher := getattr(node, "watcher", None), _Watcher):
            watcher.is_asked_for = True
    _running_passes.append(keeps := arguments[2] if len(arguments) > 2 else options.get("keep_graph", True))
    try:
        return run_engine(*arguments, **options)
    finally:
        _running_passes.remove(keeps)
