"""Tensors as shared memory, and on the right device."""

from __future__ import annotations

import ctypes
import os
import pickle
from typing import Any

import torch

from ..rank import link
from ..transfer import rebuild
from ..transfer.parcel import LARGE
from . import instance_of


class _Storage:
    """One for each block of memory, so that tensors which are views of each other stay so."""

    def __init__(self, storage: Any) -> None:
        self._storage = storage

    def __reduce__(self) -> Any:
        host = self._storage.cpu()
        block = (ctypes.c_char * host.nbytes()).from_address(host.data_ptr()) if host.nbytes() else bytearray()
        if host.nbytes():
            block.owner = host  # type: ignore[union-attr]
        return _rebuild_storage, (pickle.PickleBuffer(block), self._storage.device.type == "cuda")


def reduce(value: Any, pickler: Any) -> Any:
    kind = type(value)
    if kind is torch.storage.TypedStorage:
        return _rebuild_typed, (value._untyped_storage, value.dtype)
    if kind is torch.UntypedStorage and value.device.type in ("cpu", "cuda"):
        return rebuild.same, (pickler.adapter_memo.setdefault(value._cdata, _Storage(value)),)
    if pickler.homeward:
        # The wrappers need a process group or a compiler, and the notebook wants the model.
        if instance_of(value, "torch.nn.parallel.distributed", "DistributedDataParallel"):
            return rebuild.same, (value.module,)
        if instance_of(value, "torch._dynamo.eval_frame", "OptimizedModule"):
            return rebuild.same, (value._orig_mod,)
        if instance_of(value, "torch.distributed.tensor._api", "DTensor"):
            raise pickle.PicklingError("it is one shard of a tensor; call .full_tensor() on every rank first")
    return NotImplemented


def own_gpu() -> int:
    return link.local_rank % torch.cuda.device_count()


def _rebuild_storage(block: Any, was_on_gpu: bool) -> Any:
    size = memoryview(block).nbytes
    storage = torch.frombuffer(block, dtype=torch.uint8).untyped_storage() if size else torch.UntypedStorage(0)
    # A rank's children have its variables. The notebook has none, and gets results on the CPU.
    if was_on_gpu and "XEUS_DISTRIBUTED_GPUS" in os.environ and torch.cuda.is_available():
        # To `cuda`, device 0 means the current one.
        with torch.cuda.device(own_gpu()):
            return storage.cuda()
    # torch cannot resize memory that it did not allocate, so only large blocks are worth sharing.
    return storage if size >= LARGE else storage.clone()


def _rebuild_typed(storage: Any, dtype: Any) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
