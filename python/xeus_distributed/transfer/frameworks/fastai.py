"""fastai: a `Learner` that is saved inside `fit` goes without what that call would have taken back at its end."""

from __future__ import annotations

import sys
import traceback
from typing import Any

from ...common.kinds import instance_of
from .. import rebuild


def reduce(value: Any, pickler: Any) -> Any:
    if not (pickler.to_notebook and instance_of(value, "fastai.learner", "Learner")):
        return NotImplemented
    if not (temporary := _callbacks_of_running_fit(value)):
        return NotImplemented
    state = {name: part for name, part in value.__getstate__().items() if id(part) not in temporary}
    state["cbs"] = type(value.cbs)([callback for callback in value.cbs if id(callback) not in temporary])
    # MixUp and its kind stand in for the loss while they train.
    if id(loss_owner := getattr(value.loss_func, "__self__", None)) in temporary:
        state["loss_func"] = getattr(loss_owner, "old_lf", value.loss_func)
    return rebuild.blank, (type(value),), state


def _callbacks_of_running_fit(learner: Any) -> set[int]:
    """The ids of the callbacks given to the running `fit`. Its schedule would set the rates of every later `fit`."""
    fit, as_list = sys.modules["fastai.learner"].Learner.fit.__code__, type(learner.cbs)
    frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
    calls = [frame.f_locals for frame in frames if frame.f_code is fit]
    return {id(callback) for call in calls if call["self"] is learner for callback in as_list(call["cbs"])}
