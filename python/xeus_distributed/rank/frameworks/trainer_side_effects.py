"""What evaluating changes in accelerate's loaders, in transformers' Trainer and in Lightning's."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from ...common.private_names import relied_on
from ...transfer.references import SCALARS
from ..inner.job_objects import JobObjects
from ..inner.side_effects import keep_attributes, wrap

_POSITION_OF_A_LOADER = ("iteration", "end_of_dataloader", "remainder", "_stop_iteration")


def keep(objects: JobObjects, afterwards: contextlib.ExitStack) -> None:
    for loader in objects.of_class("accelerate", "DataLoaderStateMixin"):
        keep_attributes(loader, _POSITION_OF_A_LOADER, afterwards)
    for accelerator in objects.of_class("accelerate", "Accelerator"):
        keep_attributes(accelerator, ("step",), afterwards)
    # All GradientStates share one dictionary.
    for state in objects.of_class("accelerate", "GradientState")[:1]:
        with relied_on("accelerate", "iterating a prepared loader in this cell may disturb gradient accumulation"):
            afterwards.callback(setattr, state, "dataloader_references", state.dataloader_references)
            keep_attributes(state, ("sync_gradients",), afterwards)
    for trainer in objects.of_class("transformers", "Trainer"):
        for name in ("evaluate", "predict"):
            wrap(trainer, name, functools.partial(_unnoticed_by_callbacks, trainer), afterwards)
    for trainer in objects.of_class("lightning", "Trainer") + objects.of_class("pytorch_lightning", "Trainer"):
        if trainer.state.status == "running":
            for name in ("fit", "validate", "test", "predict"):
                wrap(trainer, name, _refuse_second_loop, afterwards)


def _unnoticed_by_callbacks(trainer: Any, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """An evaluation would count towards early stopping, and clear the flags that ask for the job's own."""
    with contextlib.ExitStack() as afterwards:
        for owner in (trainer.control, trainer.state, *trainer.callback_handler.callbacks):
            plain = tuple(name for name, value in vars(owner).items() if type(value) in SCALARS)
            keep_attributes(owner, plain, afterwards)
        history = trainer.state.log_history
        afterwards.callback(history.__delitem__, slice(len(history), None))
        return original(*arguments, **options)


def _refuse_second_loop(original: Callable[..., Any], *_arguments: Any, **_options: Any) -> NoReturn:
    raise RuntimeError(
        f"{original.__name__}() would tear down the loop that this Trainer is running; "
        "call the model on the batches yourself"
    )
