"""Questions about torch's tensors that a save has to ask, whatever kind of tensor they are."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Container, Iterator
from typing import Any, Generic, TypeVar

from ...transfer.loans import borrowing
from .. import frameworks

Note = TypeVar("Note")


class NotesOnTensors(Generic[Note]):
    """A note for each of some tensors, in the order of their arrival. It keeps none alive."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[weakref.ref[Any], Note]] = {}
        self._size_to_tidy_at = 1024

    def __contains__(self, tensor: Any) -> bool:
        return id(tensor) in self._notes and self._notes[id(tensor)][0]() is tensor

    def get(self, tensor: Any) -> Note | None:
        return self._notes[id(tensor)][1] if tensor in self else None

    def set(self, tensor: Any, note: Note) -> None:
        if tensor not in self:
            self._notes.pop(id(tensor), None)
        self._notes[id(tensor)] = weakref.ref(tensor), note
        if len(self._notes) > self._size_to_tidy_at:
            self._notes = {address: pair for address, pair in self._notes.items() if pair[0]() is not None}
            self._size_to_tidy_at = 1024 + 2 * len(self._notes)

    def items(self) -> list[tuple[Any, Note]]:
        living = ((reference(), note) for reference, note in list(self._notes.values()))
        return [(tensor, note) for tensor, note in living if tensor is not None]

    def tensors(self) -> list[Any]:
        return [tensor for tensor, _ in self.items()]


def storage_of(tensor: Any) -> Any:
    """The memory of the tensor, or of this rank's shard of it. None for a tensor that is laid out in another way."""
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        return None
    data = tensor.data
    data = data.to_local() if type(data) is not torch.Tensor and hasattr(data, "to_local") else data
    is_dense = type(data) is torch.Tensor and data.layout is torch.strided and (data.is_cpu or data.is_cuda)
    return data.untyped_storage() if is_dense else None


def is_among(tensor: Any, scanned: Container[int]) -> bool:
    """Whether the tensor is in a value, given the `storages` that a scan of the value found."""
    return id(tensor) in scanned or id(storage_of(tensor)) in scanned


def digest_of(tensor: Any) -> object:
    """Equal for equal contents. A tensor that cannot be read, as on a GPU that has failed, equals no other."""
    with contextlib.suppress(RuntimeError):
        if (storage := storage_of(tensor)) is not None:
            return borrowing.digest_of(storage)
    return object()


def shape_of(tensor: Any) -> tuple[int, ...]:
    return () if sys.modules["torch"].nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def size_of(tensor: Any) -> int:
    return 0 if (storage := storage_of(tensor)) is None else min(storage.nbytes(), tensor.nbytes)


def parameters_of(model: Any) -> Iterator[Any]:
    """A model's own `parameters` may be the user's code, or take other arguments."""
    module = sys.modules["torch"].nn.Module
    return (parameter for _, parameter in module.named_parameters(model))


def stepped_by(optimizer: Any) -> list[Any]:
    if (deepspeed := frameworks.loaded("deepspeed")) and (weights := deepspeed.weights_behind(optimizer)):
        return weights
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return [parameter for parameter in parameters if parameter.requires_grad or parameter.grad is not None]
