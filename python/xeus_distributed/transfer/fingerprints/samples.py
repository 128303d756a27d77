"""Digests of values that are too large to be read whole at every save, such as a replay buffer."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Container
from typing import Any

from ... import _core
from ..graph import Graph, classes_named, tensor_classes

_SAMPLED_PARTS = 64
_SAMPLED_NUMBERS = 4096
LARGE_STATE = 256 << 20
"""The bytes up to which a large variable's numbers are all read, and it is saved however small the model."""


def of_value(value: Any, graph: Graph, ignored: Container[int] = ()) -> int:
    """A digest of the value's length, and of some of its tensors and arrays."""
    parts = graph.instances((*tensor_classes(), *classes_named("numpy.ndarray")), [value])
    parts = [part for part in parts if id(part) not in ignored]
    chosen = parts[: -1 : len(parts) // _SAMPLED_PARTS + 1] + parts[-1:]
    is_whole = not graph.is_larger(value, LARGE_STATE)
    return _core.hash_bytes(repr([len(parts), *(_sample_of_part(part, is_whole) for part in chosen)]).encode())


def of_tensor(tensor: Any, count: int = _SAMPLED_NUMBERS) -> int:
    """A digest of about that many numbers from all over the tensor, or 0 if it cannot be read."""
    torch = sys.modules["torch"]
    with contextlib.suppress(RuntimeError):
        if torch.nn.parameter.is_lazy(tensor) or type(data := tensor.data) is not torch.Tensor:
            return 0
        if data.layout is torch.strided and (data.is_cpu or data.is_cuda) and data.numel():
            numbers = data.reshape(-1)
            numbers = numbers[:: len(numbers) // count | 1].to("cpu", copy=True).contiguous()
            return _core.hash_bytes(_core.read_memory(numbers.data_ptr(), numbers.nbytes))
    return 0


def _sample_of_part(part: Any, is_whole: bool) -> int:
    """A digest of a tensor or an array, or 0 if reading it raises, since a failed sample must not make a save fail."""
    with contextlib.suppress(Exception):
        if issubclass(type(part), tensor_classes()):
            return of_tensor(part, 1 + part.numel() if is_whole else _SAMPLED_NUMBERS)
        # A file that is mapped would be read from all over the disk.
        if not (part.dtype.hasobject or isinstance(part, classes_named("numpy.memmap"))):
            return _core.hash_bytes((part if is_whole else part.flat[:: part.size // _SAMPLED_NUMBERS | 1]).tobytes())
    return 0
