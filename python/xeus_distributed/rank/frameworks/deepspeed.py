"""DeepSpeed: records what an engine has made of its model and optimizer, and tells when its update is whole."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...common.kinds import has_class_named
from ...common.private_names import relied_on
from ...transfer import partial_state
from ...transfer.frameworks import zero_weights
from ...transfer.frameworks.deepspeed import ONLY_A_PARTITION
from .. import link

_models: weakref.WeakKeyDictionary[Any, weakref.ref[Any]] = weakref.WeakKeyDictionary()
"""By the optimizer that steps copies of the model's weights."""


def patch_engine(module: Any) -> None:
    original = module.DeepSpeedEngine.__init__

    @functools.wraps(original)
    def init(self: Any, args: Any, model: Any, *arguments: Any, **options: Any) -> None:
        zero_weights.note_before_engine(model.parameters())
        original(self, args, model, *arguments, **options)
        with relied_on("DeepSpeed", "a part of its state may come back as if it were the whole"):
            _note_partitions(self)

    module.DeepSpeedEngine.__init__ = init


def _note_partitions(engine: Any) -> None:
    inner = _torch_optimizer_of(engine)
    if reason := _why_not_whole(engine):
        for part in (*engine.module.modules(), inner):
            if part is not None:
                partial_state.note(part, f"{reason}; save it with the engine's save_checkpoint")
    if inner is None or inner is engine.optimizer:
        return
    partial_state.note(inner, ONLY_A_PARTITION)
    weights = {id(weight): weight for weight in engine.module.parameters()}
    # ZeRO 3 puts its partitions in the groups only while it steps them.
    stepped = [tensor for group in inner.param_groups for tensor in group["params"]]
    stepped += getattr(engine.optimizer, "fp32_partitioned_groups_flat", ())
    masters = [tensor for tensor in stepped if id(tensor) not in weights]
    for master in masters:
        partial_state.note(master, ONLY_A_PARTITION)
    zero_weights.note_masters(weights.values(), masters)
    _models[inner] = weakref.ref(engine.module)


def weights_behind(optimizer: Any) -> list[Any]:
    """The model's parameters that an optimizer trains through DeepSpeed's copies of them. Empty for any other."""
    model = _models[optimizer]() if optimizer in _models else None
    return [] if model is None else [weight for weight in model.parameters() if weight.requires_grad]


def _why_not_whole(engine: Any) -> str | None:
    if has_class_named(engine.module, "PipelineModule") and engine.module.num_stages > 1:
        return "each rank has only its own stage of DeepSpeed's pipeline"
    if engine.autotp_size() > 1:
        return "DeepSpeed's tensor parallelism leaves each rank a slice of the weights"
    if any(has_class_named(part, "MoE") and getattr(part, "ep_size", 1) > 1 for part in engine.module.modules()):
        return "each rank has only its own experts of DeepSpeed's MoE layers"
    return next(filter(None, map(zero_weights.why_not_whole, engine.module.parameters())), None)


def _torch_optimizer_of(engine: Any) -> Any:
    """The optimizer that does the arithmetic, or None if that is not one of torch's kind."""
    is_wrapper = has_class_named(engine.optimizer, "DeepSpeedOptimizer")
    inner = getattr(engine.optimizer, "optimizer", None) if is_wrapper else engine.optimizer
    return inner if isinstance(inner, torch.optim.Optimizer) else None


@relied_on("DeepSpeed", "a save may hold half of its step")
def watch_updates(module: Any, before: Callable[..., object], after: Callable[..., object]) -> None:
    """Calls an optimizer's step hooks around the engine's whole update.

    The engine steps its optimizer once for each group, and only afterwards gives the model the new weights.
    """
    original = module.DeepSpeedEngine._take_model_step

    @functools.wraps(original)
    def take_model_step(self: Any, *arguments: Any, **options: Any) -> Any:
        if (optimizer := _torch_optimizer_of(self)) is None:
            return original(self, *arguments, **options)
        if reason := partial_state.reason_for(self.module):
            link.notice(f"the {type(self.module).__name__} cannot be saved or pulled: {reason}")
        before(optimizer, (optimizer,), {})
        result = original(self, *arguments, **options)
        after(optimizer)
        return result

    module.DeepSpeedEngine._take_model_step = take_model_step
