"""Tensors as shared memory, on the right device, and with what torch's own pickling leaves out."""

from __future__ import annotations

import operator
import pickle
from typing import Any

import torch

from ... import _core
from ...common import gpu_placement, notices
from ...common.kinds import has_class_named
from ...common.private_names import relied_on
from ..fingerprints import storage_digests
from ..holders import name_holding
from ..loans import borrowing, frozen, lending
from ..regions import LARGE, Block, Later
from . import shards

_PLAIN = (torch.Tensor, torch.nn.Parameter)
CPU = torch.device("cpu")
_NOTHING = b""
SMALL = 4096
"""Up to this many bytes, a copy costs less than a view of the memory does."""
_OWN_PICKLING = ("__reduce_ex__", "__reduce__", "__torch_dispatch__")


class _Reduced:
    """Pickles as a reducer's result, so that one reducer can wrap what another makes."""

    def __init__(self, reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


def reduce_storage(storage: Any, pickler: Any) -> Any:
    """torch keeps one Python object for each storage, so tensors that are views of each other stay so."""
    findings, way_back = pickler.findings, pickler.way_back
    if id(storage) in findings.storages and id(storage) in pickler.boxes:
        return operator.getitem, (pickler.boxes[id(storage)], 0)
    if (device := storage.device) != CPU and device.type not in ("cpu", "cuda"):
        return NotImplemented
    gpu, size = device.index if device.type == "cuda" else None, storage.nbytes()
    findings.storages.add(id(storage))
    if id(storage) in way_back.lent:
        return lending.take_back, (way_back.lent[id(storage)], size)
    if gpu is not None and way_back.has_lost_gpu:
        raise pickle.PicklingError("it is on a GPU that has failed")
    if findings.gpu_of_tensors is None:
        findings.gpu_of_tensors = gpu
    reduced = _reduce_contents(storage, gpu, pickler)
    if id(storage) in way_back.homes:
        return lending.to_its_gpu, (_Reduced(reduced), way_back.homes[id(storage)])
    if pickler.loans is not None:
        is_weight = size > SMALL and any(
            found.has_parameters and id(storage) in found.storages for found in pickler.scanned
        )
        if is_weight or gpu is not None:
            return borrowing.borrow, (_Reduced(reduced), pickler.loans.lend(storage) if is_weight else 0, gpu)
    return reduced


def _reduce_contents(storage: Any, gpu: int | None, pickler: Any) -> Any:
    start, size = storage.data_ptr(), storage.nbytes()
    if gpu is None and size:
        pickler.findings.regions.append((start, start + size, storage))
        if (shared := pickler.shared_blocks.around(start, start + size)) is not None:
            return _storage_in, (shared, start - shared.start, size)
    if size == 0 or pickler.only_findings:
        pickler.findings.size += size
        return _rebuild_storage, (_NOTHING, gpu)
    if gpu is None and size <= SMALL:
        return _rebuild_storage, (bytearray(_core.read_memory(start, size)), None)
    if pickler.for_digest:
        pickler.findings.size += size
        # Ranks compare their digests, and each has its own GPU.
        return _rebuild_storage, (borrowing.digest_of(storage), None if pickler.to_notebook else gpu)
    if gpu is None:
        return _rebuild_storage, (Block(start, start + size, [storage]), None)
    later = Later(size, lambda: memory_of(storage_digests.bytes_in(storage)))
    return _rebuild_storage, (pickler.buffer_for(later) if size > SMALL else pickle.PickleBuffer(later.fetch()), gpu)


def memory_of(tensor: Any) -> Any:
    """The tensor's elements in order, as a buffer in this machine's memory."""
    if tensor.is_cuda or tensor.device != CPU or not tensor.is_contiguous():
        _core.require_memory(tensor.nbytes)
        # Unlike a storage's own methods `copy_` lets go of the GIL, so a rank behind a stuck collective can be freed.
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return Block(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, [tensor]).memory()


def _storage_in(block: Any, offset: int, size: int) -> Any:
    return torch.frombuffer(block, dtype=torch.uint8, offset=offset, count=size).untyped_storage()


def _rebuild_storage(block: Any, was_on_gpu: int | None) -> Any:
    size = memoryview(block).nbytes
    data = torch.frombuffer(block, dtype=torch.uint8) if size else torch.empty(0, dtype=torch.uint8, device="cpu")
    if was_on_gpu is not None and (gpu := gpu_placement.place_of(was_on_gpu)) is not None:
        return data.cuda(gpu).untyped_storage()
    # torch cannot resize memory that it did not allocate, so only large blocks are worth sharing.
    return (data if size >= LARGE else data.clone()).untyped_storage()


def reduce_typed_storage(storage: Any) -> Any:
    with relied_on("torch", "sparse and quantized tensors are copied, and keep their GPU"):
        return _rebuild_typed, (storage._untyped_storage, storage.dtype)
    return NotImplemented


def _rebuild_typed(storage: Any, dtype: Any) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def reduce_tensor(tensor: Any, pickler: Any) -> Any:
    kind = type(tensor)
    # Most tensors are only data, and there may be very many.
    if kind is torch.Tensor and is_only_data(tensor):
        storage, shape, strides, offset = (
            tensor.untyped_storage(),
            tensor.shape,
            tensor.stride(),
            tensor.storage_offset(),
        )
        size = storage.nbytes()
        fills_small_storage = 0 < size <= SMALL and size == tensor.nbytes and not offset and tensor.is_contiguous()
        if fills_small_storage and storage.device == CPU and (box := _box_for(storage, size, pickler)):
            key = tensor.dtype, shape, strides
            # Equal layouts are one object, so that the pickle holds each once.
            layouts = pickler.memo_of_reducers
            return _small_tensor, (box, layouts.get(key) or layouts.setdefault(key, (key[0], tuple(shape), strides)))
        return _tensor_on, (storage, tensor.dtype, tuple(shape), strides, offset)
    if kind not in _PLAIN:
        if pickler.to_notebook and has_class_named(tensor, "DTensor"):
            return shards.reduce_tensor(tensor, pickler)
        subclasses = kind.__mro__[: kind.__mro__.index(torch.Tensor)]
        if any(name in vars(cls) for cls in subclasses if cls not in _PLAIN for name in _OWN_PICKLING):
            return NotImplemented
    if isinstance(tensor, torch.nn.Parameter):
        pickler.findings.has_parameters = True
        if (digest := pickler.way_back.absent_weights.get(id(tensor))) is not None:
            return _absent_parameter, (tuple(tensor.shape), tensor.dtype, digest)
    is_leaf = tensor.is_leaf
    if not is_leaf and (base := _leaf_under(tensor)) is not None:
        return _view_of, (base, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())
    extras = _extras_of(tensor, is_leaf, pickler)
    data: Any = tensor.data if kind in _PLAIN else tensor.as_subclass(torch.Tensor).data
    if is_dense(data):
        data = data.untyped_storage(), data.dtype, tuple(data.shape), data.stride(), data.storage_offset()
    elif pickler.to_notebook and data.device.type == "xla":
        # Rebuilding the tensor on its device would make the notebook claim the TPU.
        data = data.cpu()
    elif kind is torch.Tensor and not tensor.requires_grad and not extras:
        return NotImplemented
    make = (
        _rebuild_cut_off
        if not is_leaf and not pickler.to_notebook and _has_source_among(tensor, pickler)
        else _rebuild_tensor
    )
    return make, (kind, data, tensor.requires_grad, is_leaf), extras or None, None, None, _restore


def _has_source_among(tensor: Any, pickler: Any) -> bool:
    """Whether the tensor was computed from a parameter that the receiver gets too.

    For a group any parameter counts, since a later cell may send it.
    """
    if not pickler.scanned:
        return False
    storages = set().union(*(found.storages for found in pickler.scanned))
    pending, seen = [tensor.grad_fn], {tensor.grad_fn, None}
    for node in pending:
        leaf = getattr(node, "variable", None)
        if leaf is not None and is_dense(leaf) and (id(leaf.untyped_storage()) in storages or pickler.for_group):
            return True
        fresh = {source for source, _ in node.next_functions} - seen
        pending += fresh
        seen |= fresh
    return False


def _box_for(storage: Any, size: int, pickler: Any) -> list[Any] | None:
    """A storage that is new to the receiver goes inside its first tensor, which halves the objects to pickle."""
    findings, start = pickler.findings, storage.data_ptr()
    if (
        id(storage) in findings.storages
        or id(storage) in pickler.way_back.homes
        or pickler.is_known(storage)
        or pickler.shared_blocks.around(start, start + size)
    ):
        return None
    findings.storages.add(id(storage))
    findings.regions.append((start, start + size, storage))
    if pickler.only_findings:
        findings.size += size
    box = [_NOTHING if pickler.only_findings else _core.read_memory(start, size)]
    pickler.note_box(storage, box)
    return box


def _small_tensor(box: list[Any], layout: tuple[Any, ...]) -> Any:
    """Rebuilds a tensor and leaves its storage in the box, for the views that come later."""
    dtype, shape, strides = layout
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device=CPU)
    data, box[0] = box[0], tensor.untyped_storage()
    _core.write_memory(tensor.data_ptr(), tensor.nbytes, data)
    return tensor


def is_only_data(tensor: Any) -> bool:
    return not tensor.requires_grad and tensor.grad is None and not tensor.__dict__ and is_dense(tensor)


def is_dense(tensor: Any) -> bool:
    return (
        tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )


def _leaf_under(view: Any) -> Any:
    """The parameter behind a view such as `weight.t()`, which gradients have to go on reaching."""
    with relied_on("torch", "gradients stop at a view of a parameter"):
        base = view._base
        if base is not None and base.is_leaf and base.requires_grad and base.dtype == view.dtype and is_dense(view):
            return base if type(view) is torch.Tensor else None
    return None


def _view_of(base: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
    with torch.enable_grad():
        return base.as_strided(shape, strides, offset)


def _extras_of(tensor: Any, is_leaf: bool, pickler: Any) -> dict[str, Any]:
    # torch's own pickling asks a parameter for its state too, but then makes a plain Parameter of any subclass.
    state = vars(tensor) if type(tensor) in _PLAIN else tensor.__getstate__()
    # bitsandbytes marks memory that the GPU can reach, which a copy of it is not.
    if type(tensor) in _PLAIN and state.keys() == {"is_paged", "page_deviceid"}:
        state = {}
    extras = {"__dict__": state} if state else {}
    if not tensor.requires_grad and not (is_leaf and tensor.grad is not None):
        return extras
    if (is_leaf or tensor.retains_grad) and tensor.grad is not None and not pickler.way_back.drops_gradients:
        extras["grad"] = tensor.grad
    with relied_on("torch", "hooks on tensors stay behind"):
        tables = {
            "_backward_hooks": tensor._backward_hooks,
            "_post_accumulate_grad_hooks": tensor._post_accumulate_grad_hooks,
        }
        extras |= {
            name: table for name, table in tables.items() if table and pickler.can_send(table, "a tensor's hook", True)
        }
    return extras


def _absent_parameter(shape: tuple[int, ...], dtype: Any, digest: int | None = None) -> Any:
    absent = torch.nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), False)
    vars(absent)[frozen.DIGEST] = digest
    return absent


def _tensor_on(storage: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Any:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def _rebuild_tensor(kind: Any, data: Any, requires_grad: bool, was_leaf: bool) -> Any:
    if type(data) is tuple:
        data = _tensor_on(*data)
    if kind is torch.nn.Parameter:
        return kind(data, requires_grad)
    tensor = (data if kind is torch.Tensor else data.as_subclass(kind)).requires_grad_(requires_grad)
    if not was_leaf:
        tensor.register_post_accumulate_grad_hook(_say_that_gradients_stop)
    return tensor


def _rebuild_cut_off(kind: Any, data: Any, requires_grad: bool, _was_leaf: bool) -> Any:
    tensor = _rebuild_tensor(kind, data, requires_grad, True)
    tensor.register_post_accumulate_grad_hook(_refuse_gradients)
    return tensor


def _restore(tensor: Any, extras: dict[str, Any]) -> None:
    state = extras.pop("__dict__", {})
    if state and type(tensor).__setstate__ is not torch.Tensor.__setstate__:
        tensor.__setstate__(state)
    else:
        attributes, slots = state if type(state) is tuple else (state, {})
        vars(tensor).update(attributes or {})
        extras |= slots
    for name, value in extras.items():
        setattr(tensor, name, value.to(tensor.device) if name == "grad" else value)


def _say_that_gradients_stop(tensor: Any) -> None:
    notices.say(_where_gradients_stop(tensor))


def _refuse_gradients(tensor: Any) -> None:
    raise RuntimeError(_where_gradients_stop(tensor))


def _where_gradients_stop(tensor: Any) -> str:
    return (
        f"gradients stop at a tensor in `{name_holding(tensor)}`, which another process computed from other tensors; "
        "compute it in this cell, or detach() it"
    )
