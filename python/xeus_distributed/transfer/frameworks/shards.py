"""Sharded tensors and models come back whole. Each rank hands over its own parts, so none needs a collective."""

from __future__ import annotations

import collections
import math
import pickle
from typing import Any

import torch

from ...common.kinds import has_class_named
from ...common.private_names import relied_on
from .. import parcel

_SHARDING_PACKAGES = tuple(f"torch.distributed.{one}" for one in ("fsdp", "_composable", "tensor", "_tensor"))
_MARKS = ("__composable_api", "_is_fsdp_managed_module", "_fsdp_use_orig_params", "_distribute_module_applied")


def reduce_tensor(tensor: Any, pickler: Any) -> Any:
    offset_of(tensor)
    pickler.findings.shards.append(tensor)
    pickler.findings.storages.add(id(tensor))
    pickler.findings.size += tensor.to_local().nbytes
    kind = tuple(tensor.shape), tensor.dtype, isinstance(tensor, torch.nn.Parameter), tensor.requires_grad
    return _whole, (pickler.way_back.shard_keys.get(id(tensor)), *kind)


def offset_of(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part starts in the whole tensor."""
    mesh, offset, shape = tensor.device_mesh, [0] * tensor.ndim, list(tensor.shape)
    if any(one.is_partial() for one in tensor.placements):
        raise pickle.PicklingError("it is one rank's share of a sum; call .full_tensor() on every rank first")
    # FSDP over tensor parallelism splits last what it lists first, and marks that with a split factor.
    splits = sorted(enumerate(tensor.placements), key=lambda one: hasattr(one[1], "split_factor"))
    for axis, placement in splits if (position := mesh.get_coordinate()) is not None else ():
        if not placement.is_replicate():
            width = -(-shape[placement.dim] // mesh.size(axis))
            start = min(width * position[axis], shape[placement.dim])
            offset[placement.dim] += start
            shape[placement.dim] = min(width, shape[placement.dim] - start)
    if (local := tensor.to_local()).numel() and tuple(local.shape) != tuple(shape):
        raise pickle.PicklingError("it is sharded in an unknown way; call .full_tensor() on every rank first")
    return tuple(offset)


def _whole(key: Any, shape: tuple[int, ...], dtype: Any, is_parameter: bool, requires_grad: bool) -> Any:
    own = parcel.being_loaded()
    whole, filled = torch.empty(shape, dtype=dtype, device="cpu"), {}
    for holder in (own, *own.siblings):
        whole_shape, offset, size, position = holder.header.shards.get(key, (None, None, None, None))
        if whole_shape == shape and offset not in filled:
            place = tuple(slice(start, start + length) for start, length in zip(offset, size, strict=True))
            whole[place] = torch.frombuffer(holder.extra(position), dtype=dtype).view(size)
            filled[offset] = math.prod(size)
    if sum(filled.values()) != whole.numel():
        raise ValueError("it is sharded, and some rank's part of it is missing")
    return torch.nn.Parameter(whole, requires_grad) if is_parameter else whole.requires_grad_(requires_grad)


def own_class(module: Any) -> type:
    """`fully_shard` gives a module a subclass of its own class."""
    kinds = type(module).__mro__
    return next(one for one in kinds if not any(base.__name__ == "FSDPModule" for base in one.__mro__))


def take_off_sharding(module: Any, state: dict[str, Any], memo: dict[Any, Any]) -> None:
    """Leaves `state` as a plain module's, with the sharded parameters that the optimizer has."""
    twins = memo.setdefault("sharded twins", {})
    if has_class_named(module, "FSDPModule"):
        twins |= _sharded_twins(module)
    if twins and not twins.keys().isdisjoint(map(id, state["_parameters"].values())):
        state["_parameters"] = {name: twins.get(id(one), one) for name, one in state["_parameters"].items()}
    tables = [name for name, one in state.items() if type(one) is collections.OrderedDict and one and "hooks" in name]
    theirs = {number for name in tables for number, hook in state[name].items() if _is_for_sharding(hook)}
    for name in tables if theirs else ():
        state[name] = collections.OrderedDict(item for item in state[name].items() if item[0] not in theirs)
    for name in [name for name in state if name.startswith(_MARKS)]:
        del state[name]


def _sharded_twins(module: Any) -> dict[int, Any]:
    """During a pass, a module has gathered copies in the place of its parameters. The keys are the copies' ids."""
    with relied_on("torch", "a sharded model that is saved during a pass may lose its link to its optimizer"):
        state = module._get_fsdp_state()
        groups = vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]
        return {
            id(one._unsharded_param): one.sharded_param
            for group in groups
            for one in (group.fsdp_params if group else ())
            if hasattr(one, "_unsharded_param")
        }
    return {}


def _is_for_sharding(hook: Any) -> bool:
    inner = getattr(hook, "hook", hook)
    return str(getattr(getattr(inner, "func", inner), "__module__", "")).startswith(_SHARDING_PACKAGES)
