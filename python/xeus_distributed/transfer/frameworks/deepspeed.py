"""DeepSpeed: an engine comes back as its plain model. Its optimizers step partitions, and stay behind."""

from __future__ import annotations

from typing import Any

from ...common.kinds import instance_of
from .. import rebuild
from ..partial_state import PartialStateError
from . import refuse_launcher_object

ONLY_A_PARTITION = (
    "DeepSpeed's optimizer steps a flat copy of this rank's part of the weights, and only the model comes back whole; "
    "keep its state with the engine's save_checkpoint"
)
# ZeRO 3 adds these to each module, beside the names that start with `ds_`.
_ADDED_TO_MODULES = (
    "_original_parameters",
    "_external_params",
    "all_parameters",
    "pre_bwd_fn",
    "post_bwd_fn",
    "applied_pre_backward",
    "applied_pre_backward_ref_cnt",
)


def reduce(value: Any, pickler: Any) -> Any:
    if instance_of(value, "deepspeed.runtime.engine", "DeepSpeedEngine"):
        if not pickler.to_notebook:
            refuse_launcher_object(value)
        return rebuild.same, (value.module,)
    if instance_of(value, "deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer"):
        raise PartialStateError(ONLY_A_PARTITION)
    return NotImplemented


def unwrap_state(_module: Any, state: dict[str, Any]) -> None:
    is_partitioned = instance_of(state["_parameters"], "deepspeed.runtime.zero.parameter_offload", "ZeROOrderedDict")
    if is_partitioned:
        # Indexing that dictionary during a pass gathers the parameter, which is a collective.
        state["_parameters"] = dict(state["_parameters"].items())
    if is_partitioned or "ds_id" in state:
        for name in [name for name in state if name.startswith("ds_") or name in _ADDED_TO_MODULES]:
            del state[name]
