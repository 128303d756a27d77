"""Counts a call's arithmetic, and weighs it against the bytes that sharing would move. Nothing here is timed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_LEAST_GAIN = 1.15
WITH_BACKWARD = 3
"""A forward and a backward pass together, in forward passes."""


class Work(NamedTuple):
    """What one forward pass takes."""

    flops: float = 0
    operators: int = 0
    batch_norms: int = 0
    output_bytes: float = 0

    def scaled(self, factor: float) -> Work:
        return self._replace(flops=self.flops * factor, output_bytes=self.output_bytes * factor)

    def since(self, earlier: Work) -> Work:
        return Work(
            self.flops - earlier.flops, self.operators - earlier.operators, self.batch_norms - earlier.batch_norms
        )


class _Machine(NamedTuple):
    """Round figures for one core, and for a GPU on PCIe. Only their ratios matter."""

    flops: float
    link_bytes: float
    memory_bytes: float
    operator_seconds: float
    message_seconds: float


_CPU = _Machine(4e10, 2e9, 1e10, 5e-6, 2e-4)
_GPU = _Machine(1e13, 1e10, 3e11, 1e-5, 2e-4)


class Load(NamedTuple):
    """The bytes that sharing a call would move or read."""

    inputs: int
    weights: int
    trained: int
    """0 for a call that records no gradients."""
    is_on_gpu: bool


def best_pieces(work: Work, load: Load, most: int) -> int:
    """Into how many pieces to cut the call. 1 means that it is too small to gain."""
    machine, passes = _GPU if load.is_on_gpu else _CPU, WITH_BACKWARD if load.trained else 1
    trips = 2 if load.trained else 1

    def seconds(pieces: int) -> float:
        arithmetic, issuing = (
            passes * work.flops / machine.flops / pieces,
            passes * work.operators * machine.operator_seconds,
        )
        # A GPU computes while the host issues the next operator.
        computing = max(arithmetic, issuing) if load.is_on_gpu else arithmetic + issuing
        to_each = 2 * load.trained + trips * (load.inputs + work.output_bytes) / pieces
        messages = trips * (5 + work.batch_norms) * machine.message_seconds
        sharing = (pieces - 1) * (to_each / machine.link_bytes + messages) + trips * load.weights / machine.memory_bytes
        return computing if pieces == 1 else _LEAST_GAIN * (computing + sharing)

    return min(range(1, most + 1), key=seconds)


class QuietMode(TorchDispatchMode):
    """The base of our own dispatch modes. They do not import torch's compiler, and do not keep a call whole."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """By default, torch imports its compiler for any mode, which takes over a second."""
        return False


class Meter(QuietMode):
    """Adds up the work of the operators that run while it is entered."""

    def __init__(self) -> None:
        super().__init__()
        self.flops, self._operators, self._batch_norms = 0.0, 0, 0

    def reading(self) -> Work:
        return Work(self.flops, self._operators, self._batch_norms)

    def set_back(self, reading: Work) -> None:
        self.flops, self._operators, self._batch_norms, _ = reading

    def __torch_dispatch__(self, operator: Any, _kinds: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        # In inference mode, an operator such as `linear` arrives before it has been taken apart.
        if torch.is_inference_mode_enabled() and operator.overloadpacket not in flop_registry:
            with self:
                if (result := operator.decompose(*arguments, **options)) is not NotImplemented:
                    return result
        result = operator(*arguments, **options)
        if not operator.is_view:
            self._operators += 1
            self._batch_norms += "batch_norm" in operator.__name__ and any(argument is True for argument in arguments)
            self.flops += _flops_of(operator, arguments, options, result)
        return result


def _flops_of(operator: Any, arguments: Any, options: Any, result: Any) -> float:
    if (formula := flop_registry.get(operator.overloadpacket)) is not None:
        # A formula refuses shapes that it does not know, and the estimate below will do for those.
        with contextlib.suppress(Exception):
            return float(formula(*arguments, **options, out_val=result))
    first = next(tensors_in(result), None)
    if first is None or first.is_nested or not first.numel():
        return 0
    # Fused recurrent and quantised layers have no formula. Each of their output vectors meets each of their weights.
    if "rnn" in operator.__name__ or "gem" in operator.__name__:
        weights = sum(tensor.numel() for tensor in tensors_in(arguments[1:]) if tensor.dim() == 2)
        return 2 * weights * first.numel() / first.shape[-1]
    return first.numel()


def tensors_in(value: Any, depth: int = 3) -> Iterator[Tensor]:
    """A quick look into the usual containers, for estimates."""
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part, depth - 1)


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Turns the compiler off, since a mode sees nothing of compiled code, and `fullgraph=True` refuses a mode."""
    can_be_set = "_dynamo" in vars(torch) and hasattr(torch.compiler, "set_stance")
    with torch.compiler.set_stance("force_eager") if can_be_set else contextlib.nullcontext():
        yield
