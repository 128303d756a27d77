"""Takes off what transformers adds to a model for a `tp_plan`, all of which refers to the ranks' device mesh."""

from __future__ import annotations

import inspect
from typing import Any

from ...common.kinds import has_class_named, instance_of
from ..partial_state import PartialStateError

_MARKS = ("_device_mesh", "_tp_size", "_is_hooked", "_hf_tp_plan")
_HOMES = ("transformers.distributed.tensor_parallel", "transformers.integrations.tensor_parallel")
_CURE = "save it with save_pretrained on every rank"


def take_off(module: Any, state: dict[str, Any]) -> None:
    if state.get("_pp_forward_wrapped"):
        raise PartialStateError("each rank has only its own stage of the pipeline")
    if not state.keys() & {"_is_hooked", "_hf_tp_plan", "_tp_size"}:
        return
    if _is_added_by_plan(state.get("forward")):
        _require_whole_parameters(state)
        _put_back_forward(module, state)
        _put_back_expert_count(state)
    # Before version 5, the plan is carried out by hooks, and some of its styles keep a slice as a plain parameter.
    if str(state.get("_hf_tp_plan")).startswith("local_") and state["_parameters"]:
        raise PartialStateError(f"its plan leaves each rank a slice of a weight as a plain tensor; {_CURE}")
    if _is_added_by_plan(state.get("__repr__")):
        del state["__repr__"]
    for name in _MARKS:
        state.pop(name, None)


def _is_added_by_plan(function: Any) -> bool:
    return inspect.isfunction(function) and function.__module__ in _HOMES


def _require_whole_parameters(state: dict[str, Any]) -> None:
    """For the length of a pass, some styles put this rank's slices in the place of the sharded parameters."""
    for weight in state["_parameters"].values():
        if weight is not None and not (instance_of(weight, "torch.nn", "Parameter") or _is_sharded(weight)):
            raise PartialStateError("it is inside a tensor-parallel pass, and has only this rank's slice of a weight")


def _is_sharded(weight: Any) -> bool:
    return has_class_named(weight, "DTensor")


def _put_back_forward(module: Any, state: dict[str, Any]) -> None:
    while _is_added_by_plan(state["forward"]):
        original = inspect.getclosurevars(state["forward"]).nonlocals.get("original_forward")
        if original is None:
            raise PartialStateError(f"this version of transformers ties its `forward` to the ranks; {_CURE}")
        state["forward"] = original
    if getattr(state["forward"], "__func__", None) is type(module).forward:
        del state["forward"]


def _put_back_expert_count(state: dict[str, Any]) -> None:
    """Expert parallelism leaves `num_experts` at the number that this rank has."""
    for weight in filter(_is_sharded, state["_parameters"].values()):
        if weight.ndim == 3 and state.get("num_experts") == len(weight.to_local()):
            state["num_experts"] = len(weight)
