"""accelerate: values travel without its wrappers, which know how many processes there were."""

from __future__ import annotations

from typing import Any

from ...common import gpu_placement
from ...common.kinds import instance_of
from .. import rebuild
from . import refuse_launcher_object

_FOR_ITS_PROCESSES = (("accelerate.state", "AcceleratorState"), ("accelerate.data_loader", "DataLoaderStateMixin"))


def reduce(value: Any, pickler: Any) -> Any:
    if not pickler.to_notebook and any(instance_of(value, *place) for place in _FOR_ITS_PROCESSES):
        refuse_launcher_object(value)
    if not pickler.to_notebook and instance_of(value, "accelerate.state", "PartialState"):
        return type(value), ()
    if instance_of(value, "accelerate.optimizer", "AcceleratedOptimizer"):
        return rebuild.same, (value.optimizer,)
    if instance_of(value, "accelerate.scheduler", "AcceleratedScheduler"):
        return rebuild.same, (value.scheduler,)
    if instance_of(value, "accelerate.hooks", "AlignDevicesHook"):
        return _reduce_hook(value, pickler)
    return NotImplemented


def _reduce_hook(hook: Any, pickler: Any) -> Any:
    """A model from `device_map` has hooks that send its inputs after its weights, and they have to follow those."""
    # The tied weights are listed by their addresses, which mean nothing in another process.
    state = vars(hook) | {"input_device": None, "tied_params_map": None if hook.tied_params_map is None else {}}
    if not pickler.to_notebook:
        return rebuild.blank, (type(hook),), state, None, None, _aim_at_own_gpu
    in_notebook = state.pop("device_in_notebook", "cpu")
    if gpu_placement.gpu_named_by(hook.execution_device) is not None or in_notebook != "cpu":
        state["execution_device"] = in_notebook if pickler.way_back.homes else "cpu"
    return rebuild.blank, (type(hook),), state


def _aim_at_own_gpu(hook: Any, state: dict[str, Any]) -> None:
    vars(hook).update(state)
    if (gpu := gpu_placement.gpu_named_by(hook.execution_device)) is not None:
        own = gpu_placement.place_of(gpu)
        hook.device_in_notebook, hook.execution_device = gpu, "cpu" if own is None else own


def unwrap_state(module: Any, state: dict[str, Any]) -> None:
    """Takes off mixed precision's `forward`, and the mark that would make a later Accelerator skip the model."""
    state.pop("_is_accelerate_prepared", None)
    if (original := state.pop("_original_forward", None)) is not None:
        state["forward"] = original
        if getattr(original, "__func__", None) is type(module).forward:
            del state["forward"]
