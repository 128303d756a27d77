"""accelerate: values travel without its wrappers, which know how many processes there were."""

from __future__ import annotations

from typing import Any

from ...common.kinds import instance_of
from .. import rebuild
from . import refuse_launcher_object

_FOR_ITS_PROCESSES = (("accelerate.state", "AcceleratorState"), ("accelerate.data_loader", "DataLoaderStateMixin"))


def reduce(value: Any, pickler: Any) -> Any:
    if instance_of(value, "accelerate.accelerator", "Accelerator"):
        refuse_launcher_object(value)
    if not pickler.to_notebook and any(instance_of(value, *one) for one in _FOR_ITS_PROCESSES):
        refuse_launcher_object(value)
    if not pickler.to_notebook and instance_of(value, "accelerate.state", "PartialState"):
        return type(value), ()
    if instance_of(value, "accelerate.optimizer", "AcceleratedOptimizer"):
        return rebuild.same, (value.optimizer,)
    if instance_of(value, "accelerate.scheduler", "AcceleratedScheduler"):
        return rebuild.same, (value.scheduler,)
    return NotImplemented


def unwrap_state(module: Any, state: dict[str, Any]) -> None:
    """Takes off mixed precision's `forward`, and the mark that would make a later Accelerator skip the model."""
    state.pop("_is_accelerate_prepared", None)
    if (original := state.pop("_original_forward", None)) is not None:
        state["forward"] = original
        if getattr(original, "__func__", None) is type(module).forward:
            del state["forward"]
