"""NCCL's calls only queue work. An aborted call returns as if it had succeeded, and the work behind it then runs."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Iterator
from typing import Any

from ... import _core
from ...common.gpu_placement import own_gpu
from ...common.private_names import relied_on
from ...transfer.fingerprints import storage_digests
from .. import gpu_work, link
from ..results import pausing
from . import queued_updates

_SECONDS_TO_DRAIN = 10


def start() -> None:
    torch = sys.modules["torch"]
    # `dcp.async_save` refuses a process group without a back end for the CPU.
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl", device_id=torch.device("cuda", own_gpu()))
    with relied_on("torch", 'get_backend() says "cpu:gloo,cuda:nccl", and not "nccl"'):
        groups, world = torch.distributed.distributed_c10d._world.pg_map, torch.distributed.group.WORLD
        groups[world] = "nccl", groups[world][1]
    # NCCL cannot be aborted while it connects, and may put that off until the first collective.
    torch.distributed.all_reduce(torch.zeros(1).cuda(own_gpu()))


def abort() -> None:
    try:
        with pausing.only_save(), _weights_kept():
            _abort()
    except Exception as error:
        link.notice(f"NCCL could not be aborted, so a waiting rank may not be freed ({error})")


@relied_on("torch", "a rank that waits in an NCCL collective cannot be freed")
def _abort() -> None:
    torch = sys.modules["torch"]
    if torch.__version__ < "2.6":
        # Before 2.6, destroying a group aborts it.
        torch.distributed.destroy_process_group()
    else:
        # This call aborts all communicators at once. Aborted one by one, they can wait for each other.
        torch.distributed.distributed_c10d._abort_process_group()


@contextlib.contextmanager
def _weights_kept() -> Iterator[None]:
    """An update may be queued behind the collective, so all that it could yet spoil is put back."""
    torch, copies = sys.modules["torch"], []
    if gpu_work.is_stuck(0.2):
        queued_updates.take_back_for_good()
        with gpu_work.beside_queued_work(0):
            for weight in _memory_on_gpus(torch):
                try:
                    _core.require_memory(weight.nbytes)
                except _core.Refusal:
                    link.notice("there is no memory to protect all the weights from an update that is still queued")
                    break
                copies.append((weight, torch.empty(weight.shape, dtype=weight.dtype, device="cpu").copy_(weight)))
    yield
    if copies and not gpu_work.is_stuck(_SECONDS_TO_DRAIN):
        with gpu_work.beside_queued_work(0):
            for weight, copy in copies:
                weight.copy_(copy)


def _memory_on_gpus(torch: Any) -> list[Any]:
    """The bytes of what is trained, then of other tensors such as an optimizer's, and last of frozen weights."""
    tensors = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    tensors = [tensor for tensor in tensors if type(tensor) in (torch.nn.Parameter, torch.Tensor) and tensor.is_cuda]
    tensors.sort(key=lambda tensor: (not tensor.requires_grad, type(tensor) is torch.nn.Parameter))
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.is_leaf and tensor.layout is torch.strided)
    return [storage_digests.bytes_in(storage) for storage in {id(storage): storage for storage in storages}.values()]
