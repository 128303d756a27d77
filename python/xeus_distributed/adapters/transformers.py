"""transformers: TrainingArguments from the notebook must not bring its one-process set-up along."""

from __future__ import annotations

import copyreg
from typing import Any

from . import instance_of, refuse_launcher_object


def reduce(value: Any, _pickler: Any) -> Any:
    if instance_of(value, "transformers.trainer", "Trainer"):
        refuse_launcher_object(value)
    if not instance_of(value, "transformers.training_args", "TrainingArguments"):
        return NotImplemented
    settings = {name: item for name, item in vars(value).items() if not name.endswith("_setup_devices")}
    return (
        vars(copyreg)["__newobj__"],
        (type(value),),
        {**settings, "distributed_state": None},
        None,
        None,
        _set_up_here,
    )


def _set_up_here(arguments: Any, settings: dict[str, Any]) -> None:
    vars(arguments).update(settings)
    # Reading it is what sets up the devices and the process group.
    _ = arguments.device
