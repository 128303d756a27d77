"""Sharded tensors and models come back whole. Each rank hands over its own parts, so none needs a collective."""

from __future__ import annotations

import collections
import math
from typing import Any

import torch

from ...common.kinds import has_class_named
from ...common.private_names import relied_on
from .. import parcel
from ..partial_state import PartialStateError
from . import pieces

_SHARDING_PACKAGES = (
    *(f"torch.distributed.{name}" for name in ("fsdp", "_composable", "tensor", "_tensor")),
    "deepspeed.runtime.",
    "deepspeed.utils.nvtx",
    "transformers.distributed.tensor_parallel",
    "transformers.integrations.tensor_parallel",
)
_MARKS = (
    "__composable_api",
    "_is_fsdp_managed_module",
    "_fsdp_use_orig_params",
    "_wrap_overrides",
    "_distribute_module_applied",
)
_UNKNOWN = "it is sharded in an unknown way; call .full_tensor() on every rank first"


def reduce_tensor(tensor: Any, pickler: Any) -> Any:
    shape, local = tuple(tensor.shape), tensor.to_local().detach()
    offset, size, grid = _block_of(tensor)

    def describe(put: pieces.Put) -> Any:
        return (shape, offset, size, put(local), grid) if local.numel() else None

    key = pieces.note(pieces.Shard(tensor, describe), [local], pickler)
    pickler.findings.storages.add(id(tensor))
    return _whole, (key, shape, tensor.dtype, isinstance(tensor, torch.nn.Parameter), tensor.requires_grad)


def _block_of(tensor: Any) -> tuple[tuple[int, ...], ...]:
    """The offset and size of this rank's part, and the shape in which the whole tensor has that part as one block."""
    mesh, offset, size = tensor.device_mesh, [0] * tensor.ndim, list(tensor.shape)
    if any(placement.is_partial() for placement in tensor.placements):
        raise PartialStateError("it is one rank's share of a sum; call .full_tensor() on every rank first")
    if (position := mesh.get_coordinate()) is None:
        return tuple(offset), tuple(size), tuple(size)
    splits = [(axis, placement) for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    # FSDP over tensor parallelism splits last what it lists first, and marks that with a split factor.
    for axis, placement in sorted(splits, key=lambda split: hasattr(split[1], "split_factor")):
        width = -(-size[placement.dim] // mesh.size(axis))
        start = min(width * position[axis], size[placement.dim])
        offset[placement.dim] += start
        size[placement.dim] = min(width, size[placement.dim] - start)
    if (local := tensor.to_local()).numel() and tuple(local.shape) != tuple(size):
        raise PartialStateError(_UNKNOWN)
    grid = list(tensor.shape)
    for dim, packs in sorted(_packs_of(tensor, splits).items(), reverse=True):
        offset[dim : dim + 1] = 0, offset[dim] // packs
        size[dim : dim + 1] = packs, size[dim] // packs
        grid[dim : dim + 1] = packs, grid[dim] // packs
    return tuple(offset), tuple(size), tuple(grid)


def _packs_of(tensor: Any, splits: list[tuple[int, Any]]) -> dict[int, int]:
    """By dimension: how many weights lie side by side there, each split by itself, as in a fused `gate_up_proj`."""
    packs, mesh = {}, tensor.device_mesh
    for axis, placement in splits:
        factor, dim = int(getattr(placement, "split_factor", 1)), placement.dim % tensor.ndim
        others = [its_axis for its_axis, other in splits if its_axis != axis and other.dim % tensor.ndim == dim]
        if factor in (1, math.prod(mesh.size(other) for other in others if other > axis)):
            continue
        if others or tensor.shape[dim] % (factor * mesh.size(axis)):
            raise PartialStateError(_UNKNOWN)
        packs[dim] = factor
    return packs


def _whole(key: Any, shape: tuple[int, ...], dtype: Any, is_parameter: bool, requires_grad: bool) -> Any:
    own = parcel.being_loaded()
    whole, filled = torch.empty(shape, dtype=dtype, device="cpu"), {}
    for holder in (own, *own.siblings):
        entry = holder.header.shards.get(key, ())
        if len(entry) < 4 or entry[0] != shape or entry[1] in filled:
            continue
        # The first two stored formats have no grid.
        offset, size, position, grid = (*entry[1:], shape)[:4]
        place = tuple(slice(start, start + length) for start, length in zip(offset, size, strict=True))
        whole.view(grid)[place] = torch.frombuffer(holder.extra(position), dtype=dtype).view(size)
        filled[offset] = math.prod(size)
    if sum(filled.values()) != whole.numel():
        raise ValueError(pieces.MISSING)
    return torch.nn.Parameter(whole, requires_grad) if is_parameter else whole.requires_grad_(requires_grad)


def own_class(module: Any) -> type:
    """The module's class from before `fully_shard`, which gives the module a subclass."""
    kinds = type(module).__mro__
    return next(kind for kind in kinds if not any(base.__name__ == "FSDPModule" for base in kind.__mro__))


def take_off_sharding(module: Any, state: dict[str, Any], memo: dict[Any, Any]) -> None:
    """Leaves `state` as a plain module's, with the sharded parameters that the optimizer has."""
    twins = memo.setdefault("sharded twins", {})
    if has_class_named(module, "FSDPModule"):
        twins |= _sharded_twins(module)
    if twins and not twins.keys().isdisjoint(map(id, state["_parameters"].values())):
        state["_parameters"] = {
            name: twins.get(id(parameter), parameter) for name, parameter in state["_parameters"].items()
        }
    tables = [
        name for name, value in state.items() if type(value) is collections.OrderedDict and value and "hooks" in name
    ]
    sharding_hooks = {number for name in tables for number, hook in state[name].items() if _is_for_sharding(hook)}
    if sharding_hooks:
        for name in tables:
            state[name] = collections.OrderedDict(item for item in state[name].items() if item[0] not in sharding_hooks)
    for name in [name for name in state if name.startswith(_MARKS)]:
        del state[name]


def _sharded_twins(module: Any) -> dict[int, Any]:
    """During a pass, a module has gathered copies in the place of its parameters. The keys are the copies' ids."""
    with relied_on("torch", "a sharded model that is saved during a pass may lose its link to its optimizer"):
        state = module._get_fsdp_state()
        groups = vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]
        return {
            id(parameter._unsharded_param): parameter.sharded_param
            for group in groups
            if group
            for parameter in group.fsdp_params
            if hasattr(parameter, "_unsharded_param")
        }
    return {}


def _is_for_sharding(hook: Any) -> bool:
    inner = getattr(hook, "hook", hook)
    return str(getattr(getattr(inner, "func", inner), "__module__", "")).startswith(_SHARDING_PACKAGES)
