"""A tensor as one run of bytes, in the order of its dimensions in memory, so that `channels_last` stays."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_WRITABLE = 0x200
_view_of_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class Form(NamedTuple):
    """All of a tensor but its numbers."""

    shape: tuple[int, ...]
    order: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def new_tensor(self) -> Tensor:
        in_order = torch.empty([self.shape[dim] for dim in self.order], dtype=self.dtype, device=self.device)
        return _in_own_order(in_order, self.order).detach()


def device_of(tensor: Tensor) -> torch.device:
    return tensor.untyped_storage().device


def address_of(tensor: Tensor) -> int:
    """It is the same for all views of the tensor's memory."""
    return tensor.untyped_storage().data_ptr()


def is_ordinary(tensor: Tensor) -> bool:
    """Whether the tensor is its bytes and nothing else, unlike a sparse, sharded or uninitialised one."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
        and tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and (tensor.is_cpu or tensor.is_cuda)
    )


def order_of(tensor: Tensor) -> tuple[int, ...]:
    strides = tensor.stride()
    if tensor.is_contiguous() or 0 in strides:
        return tuple(range(len(strides)))
    return tuple(sorted(range(len(strides)), key=lambda dim: -strides[dim]))


def form_of(tensor: Tensor) -> Form:
    return Form(tuple(tensor.shape), order_of(tensor), tensor.dtype, device_of(tensor))


def bare(tensor: Tensor) -> Tensor:
    """The same memory without a graph or a subclass. Writing to it does not count as a change for autograd."""
    data = tensor.data
    return data if type(data) is Tensor else data.as_subclass(Tensor)


@contextlib.contextmanager
def holding_other_data(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    """Gives the tensors copies of the values for the block. Their own memory stays, since a graph may have saved it."""
    own = [bare(tensor) for tensor in tensors]
    try:
        for tensor, value in zip(tensors, values, strict=True):
            tensor.data = value.clone()
        yield
    finally:
        for tensor, data in zip(tensors, own, strict=True):
            tensor.data = data


def dense(tensor: Tensor, order: tuple[int, ...] | None = None) -> Tensor:
    """The tensor without gaps in its memory. It is a copy only where it has to be."""
    order = order_of(tensor) if order is None else order
    return _in_own_order(tensor.permute(order).contiguous(), order)


def bytes_of(tensor: Tensor, order: tuple[int, ...] | None = None) -> Tensor:
    """A flat view for a dense tensor, and otherwise a flat copy."""
    in_order = bare(tensor).resolve_conj().resolve_neg().permute(order_of(tensor) if order is None else order)
    # A single element counts as contiguous with any stride, and a view as bytes needs a stride of one.
    return in_order.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def buffer_of(tensor: Tensor) -> memoryview:
    """For a contiguous tensor on the CPU, which the caller keeps alive."""
    view: memoryview = (
        _view_of_memory(tensor.data_ptr(), tensor.nbytes, _WRITABLE) if tensor.numel() else memoryview(b"")
    )
    return view


def _in_own_order(tensor: Tensor, order: tuple[int, ...]) -> Tensor:
    return tensor.permute([order.index(dim) for dim in range(len(order))])
