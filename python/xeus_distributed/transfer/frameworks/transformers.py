"""transformers: models that can record their outputs anywhere, and TrainingArguments that are set up in each rank."""

from __future__ import annotations

import collections
import sys
from typing import Any

from ...common.kinds import instance_of
from ...common.private_names import relied_on
from .. import rebuild
from . import tensor_parallel, training_arguments


def reduce(value: Any, pickler: Any) -> Any:
    if instance_of(value, "transformers.modeling_utils", "PreTrainedModel"):
        from .torch import reduce_module

        return reduce_module(value, pickler, _register_outputs)
    is_config = pickler.to_notebook and instance_of(value, "transformers.configuration_utils", "PretrainedConfig")
    if is_config and "distributed_config" in vars(value):
        # `save_pretrained` would look for the other ranks.
        settings = {name: item for name, item in vars(value).items() if name != "distributed_config"}
        return rebuild.blank, (type(value),), settings
    if not instance_of(value, "transformers.training_args", "TrainingArguments"):
        return NotImplemented
    if not pickler.to_notebook and (made_anew := training_arguments.reduce(value)) is not None:
        return made_anew
    settings = {**training_arguments.settings_of(value), "distributed_state": None}
    return rebuild.blank, (type(value),), settings, None, None, _set_up_here


@relied_on("transformers", "output_hidden_states=True may give nothing")
def _register_outputs(model: Any) -> None:
    """Enters the model's class in the table of outputs, as its constructor does, which unpickling skips."""
    table = sys.modules["transformers.modeling_utils"]._CAN_RECORD_REGISTRY
    # Later versions wrap the table in a class that takes the model, over the same keys.
    dict.__setitem__(table, str(type(model)), model._can_record_outputs)


def unwrap_state(module: Any, state: dict[str, Any]) -> None:
    """Takes off tensor parallelism, and the hooks that capture outputs, which the model puts back as it needs them."""
    tensor_parallel.take_off(module, state)
    state.pop("_output_capturing_hooks_installed", None)
    hooks = state.get("_forward_hooks", {})
    kept = [
        item for item in hooks.items() if getattr(item[1], "__module__", "") != "transformers.utils.output_capturing"
    ]
    if len(kept) < len(hooks):
        state["_forward_hooks"] = collections.OrderedDict(kept)


def _set_up_here(arguments: Any, settings: dict[str, Any]) -> None:
    vars(arguments).update(settings)
    training_arguments.note(arguments, None)
    # Reading `device` is what sets up the devices and the process group.
    _ = arguments.device
