"""torch's values: which of them need more than their own pickling, and models without their wrappers."""

from __future__ import annotations

import collections
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from ...common import gpu_placement, notices
from ...common.kinds import has_class_named, instance_of
from ...common.private_names import relied_on
from .. import partial_state, rebuild, sent_generators
from . import accelerate, flat_parameters, in_use, many_tensors, optimizers, parametrized, shards, tensors, zero_weights


def _reduce_tensor(tensor: Any, pickler: Any) -> Any:
    if pickler.to_notebook:
        partial_state.refuse_if_noted(tensor)
        if flat_parameters.is_flattened(tensor):
            return flat_parameters.reduce_tensor(tensor)
        if zero_weights.is_managed(tensor):
            return zero_weights.reduce(tensor, pickler)
    return tensors.reduce_tensor(tensor, pickler)


BY_TYPE = {
    torch.Tensor: _reduce_tensor,
    torch.nn.Parameter: _reduce_tensor,
    flat_parameters.Span: flat_parameters.reduce_span,
    torch.UntypedStorage: tensors.reduce_storage,
}
SCANNED_TOGETHER = {torch.Tensor: many_tensors.scan}


def reduce(value: Any, pickler: Any) -> Any:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return _reduce_tensor(value, pickler)
    if kind is collections.OrderedDict:
        return _reduce_hook_table(value)
    if issubclass(kind, torch.nn.Module):
        return reduce_module(value, pickler)
    if issubclass(kind, type) and parametrized.is_class_of_layer(value):
        return parametrized.reduce_class(value)
    if issubclass(kind, torch.optim.Optimizer):
        return optimizers.reduce(value, pickler)
    if issubclass(kind, torch.amp.GradScaler):
        return _reduce_scaler(value)
    if kind is FunctionType:
        return _reduce_compiled_function(value, pickler)
    if kind is torch.storage.TypedStorage:
        return tensors.reduce_typed_storage(value)
    if kind is torch.device and value.type == "cuda":
        return _reduce_device(value, pickler)
    if issubclass(kind, torch.Generator):
        return _reduce_generator(value, pickler)
    return NotImplemented


def _reduce_scaler(scaler: Any) -> Any:
    """A scaler refuses to be pickled between its `step` and its `update`, which is where a save may find it."""
    with relied_on("torch", "a GradScaler cannot be saved in the middle of a step"):
        if scaler.is_enabled() and scaler._per_optimizer_states:
            between_steps = rebuild.blank(type(scaler))
            no_steps = collections.defaultdict[int, Any](scaler._per_optimizer_states.default_factory)
            vars(between_steps).update(vars(scaler), _per_optimizer_states=no_steps)
            return rebuild.same, (between_steps,)
    return NotImplemented


def _reduce_compiled_function(function: FunctionType, pickler: Any) -> Any:
    """What `torch.compile` made of a function holds the compiler's state, so the receiver gets the function."""
    original = vars(function).get("_torchdynamo_orig_callable")
    # functools.wraps copies that attribute to the user's own wrappers.
    if original is None or not function.__globals__.get("__name__", "").startswith("torch._dynamo"):
        return NotImplemented
    if not pickler.to_notebook:
        notices.say(f"`{function.__name__}` arrives without torch.compile; compile it inside the cell")
    return rebuild.same, (original,)


def reduce_module(module: Any, pickler: Any, on_arrival: Callable[[Any], None] | None = None) -> Any:
    if pickler.to_notebook:
        partial_state.refuse_if_noted(module)
        # The wrappers need a process group or a compiler, and the notebook wants the model.
        if isinstance(module, torch.nn.parallel.DistributedDataParallel) or instance_of(
            module, "torch.distributed.fsdp", "FullyShardedDataParallel"
        ):
            return rebuild.same, (module.module,)
        if has_class_named(module, "OptimizedModule"):
            with relied_on("torch", "a compiled model comes back in its wrapper"):
                return rebuild.same, (module._orig_mod,)
    # A model that the notebook's own Accelerator has prepared would be skipped by the ranks', and train alone.
    is_wrapped = pickler.to_notebook or "_is_accelerate_prepared" in vars(module)
    removed, changed = _without_wrappers(module, pickler) if is_wrapped else (set(), {})
    changed |= dict.fromkeys(pickler.way_back.left_out.get(id(module), ()))
    if isinstance(vars(module).get("hf_device_map"), dict):
        _carry_device_map(vars(module), pickler, removed, changed)
    is_parametrized = parametrized.is_class_of_layer(type(module))
    if not (removed or changed or on_arrival or is_parametrized):
        return NotImplemented
    reduced = parametrized.reduce_layer(module) if is_parametrized else module.__reduce_ex__(5)
    if len(reduced) < 3 or not isinstance(reduced[2], dict):
        return reduced
    make, arguments, own_state = reduced[:3]
    if has_class_named(module, "FSDPModule") and pickler.to_notebook:
        make, arguments = rebuild.blank, (shards.own_class(module),)
    kept = {name: changed.get(name, item) for name, item in own_state.items() if name not in removed}
    return make, arguments, (kept, on_arrival), None, None, _restore_module


class _DeviceMap:
    """Pickles as a model's `hf_device_map` with the receiving rank's own devices in it."""

    def __init__(self, devices: dict[str, Any]) -> None:
        self._devices = devices

    def __reduce__(self) -> Any:
        return _own_device_map, (self._devices,)


class _OwnDeviceMap(dict[str, Any]):
    """A rank's `hf_device_map`, which keeps the notebook's for the way back."""

    in_notebook: dict[str, Any]


def _carry_device_map(state: dict[str, Any], pickler: Any, removed: set[str], changed: dict[str, Any]) -> None:
    devices = state["hf_device_map"]
    if not pickler.to_notebook:
        changed["hf_device_map"] = _DeviceMap(devices)
    elif pickler.way_back.homes and type(devices) is _OwnDeviceMap:
        changed["hf_device_map"] = devices.in_notebook
    else:
        removed.add("hf_device_map")


def _own_device_map(devices: dict[str, Any]) -> dict[str, Any]:
    """accelerate and `Trainer` take a map of several entries to mean several devices, and then do not use DDP."""
    own = {}
    for name, device in devices.items():
        gpu = gpu_placement.gpu_named_by(device)
        if gpu is None:
            own[name] = device
        else:
            own_gpu = gpu_placement.place_of(gpu)
            own[name] = "cpu" if own_gpu is None else own_gpu
    arrived = _OwnDeviceMap({"": next(iter(own.values()))} if len(set(own.values())) == 1 else own)
    arrived.in_notebook = devices
    return arrived


def _without_wrappers(module: Any, pickler: Any) -> tuple[set[str], dict[str, Any]]:
    """The attributes that other frameworks' wrappers have added, and the first values of those that they changed."""
    state, memo = dict(vars(module)), pickler.memo_of_reducers
    for framework in memo.get("in use") or memo.setdefault("in use", in_use()):
        if hasattr(framework, "unwrap_state") and (pickler.to_notebook or framework is accelerate):
            framework.unwrap_state(module, state)
    if pickler.to_notebook:
        flat_parameters.put_back_parameters(module, state)
        shards.take_off_sharding(module, state, memo)
    changed = {name: item for name, item in state.items() if vars(module).get(name) is not item}
    return vars(module).keys() - state.keys(), changed


def _restore_module(module: Any, contents: tuple[dict[str, Any], Callable[[Any], None] | None]) -> None:
    state, on_arrival = contents
    module.__setstate__(state)
    if on_arrival is not None:
        on_arrival(module)


def _reduce_hook_table(table: Any) -> Any:
    """Hooks are numbered by a counter of the process, so the receiver's next hook could replace a sent one."""
    if not table or not all(type(number) is int and callable(hook) for number, hook in table.items()):
        return NotImplemented
    return _hook_table, (max(table),), vars(table) or None, None, iter(table.items())


def _hook_table(highest: int) -> Any:
    handles = torch.utils.hooks.RemovableHandle
    handles.next_id = max(handles.next_id, highest + 1)
    return collections.OrderedDict()


def _reduce_device(device: Any, pickler: Any) -> Any:
    if pickler.to_notebook or not torch.cuda.is_available():
        return NotImplemented
    pickler.findings.gpus[id(device)] = device.index
    # A value that names several GPUs chooses among them itself.
    if any(id(device) in found.gpus and len(set(found.gpus.values()) - {None}) > 1 for found in pickler.scanned):
        return NotImplemented
    return _own_device, (device.index,)


def _own_device(index: int | None) -> Any:
    if not gpu_placement.is_chosen_here():
        return torch.device("cuda", index)
    gpu = gpu_placement.place_of(index or 0)
    return torch.device("cpu") if gpu is None else torch.device("cuda", None if index is None else gpu)


def _reduce_generator(generator: Any, pickler: Any) -> Any:
    if generator is torch.default_generator:
        return getattr, (torch, "default_generator")
    if generator.device.type != "cuda":
        return sent_generators.reduce(generator, pickler)
    on_own_gpu = _gpu_generator, (generator.device.index or 0, generator.get_state())
    return sent_generators.reduce(generator, pickler, on_own_gpu)


def _gpu_generator(index: int, state: Any) -> Any:
    """A GPU generator's state fits no generator of the CPU, so even in the notebook it stays on a GPU."""
    gpu = gpu_placement.place_of(index)
    return torch.Generator(torch.device("cuda", gpu or 0)).set_state(state)
