"""torch's optimizers, whose own pickling keeps three of their attributes and none of their hooks."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from .. import rebuild
from ..partial_state import PartialStateError
from . import sharded_optimizers


def reduce(optimizer: Any, pickler: Any) -> Any:
    whole = sharded_optimizers.as_whole(optimizer, pickler) if pickler.to_notebook else None
    kind, state = whole or (type(optimizer), dict(vars(optimizer)))
    base = torch.optim.Optimizer
    if kind.__getstate__ is not base.__getstate__ or kind.__reduce_ex__ is not base.__reduce_ex__:
        if whole is not None:
            raise PartialStateError(f"its state is sharded, and a {kind.__name__} pickles only this rank's part")
        return NotImplemented
    if "found_inf" in state:
        # A GradScaler lends a fused optimizer these for one step. Left there, they would scale or skip every later one.
        del state["found_inf"]
        state.pop("grad_scale", None)
    has_scheduler = hasattr(state.get("step"), "_wrapped_by_lr_sched")
    if has_scheduler:
        del state["step"]
    state.pop("_is_accelerate_prepared", None)
    for name in state.keys() - {"defaults", "state", "param_groups"}:
        if state[name] is not None and not pickler.can_send(
            state[name], f"the `{name}` of a {kind.__name__}", name.endswith("hooks")
        ):
            del state[name]
    return rebuild.blank, (kind,), (state, has_scheduler), None, None, _restore


def _restore(optimizer: Any, contents: tuple[dict[str, Any], bool]) -> None:
    state, has_scheduler = contents
    optimizer.__setstate__(state)
    if has_scheduler:
        _tell_scheduler_of_steps(optimizer)
    if torch.version.cuda and optimizer.state and not vars(optimizer).get("state_follows_parameters"):
        optimizer.state_follows_parameters = True
        optimizer.register_step_pre_hook(_move_state)


def _tell_scheduler_of_steps(optimizer: Any) -> None:
    """Wraps `step` as a scheduler does, since the scheduler warns if it finds its wrapper gone."""
    reference = weakref.ref(optimizer)

    def step(*arguments: Any, **options: Any) -> Any:
        alive: Any = reference()
        alive._opt_called = True
        return type(alive).step(alive, *arguments, **options)

    vars(step)["_wrapped_by_lr_sched"] = True
    optimizer.step = step


def _move_state(optimizer: Any, *_: Any) -> None:
    """A pulled optimizer's moments may be on the CPU, and `model.to(device)` moves only the parameters."""
    states = list(optimizer.state.items())
    if any(
        name != "step" and isinstance(entry, torch.Tensor) and entry.device != parameter.device
        for parameter, entries in states[:1] + states[-1:]
        if isinstance(parameter, torch.Tensor)
        for name, entry in entries.items()
    ):
        groups = optimizer.param_groups
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.param_groups = groups
