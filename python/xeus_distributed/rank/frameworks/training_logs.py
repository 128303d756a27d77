"""What Trainer, Lightning and Keras log becomes the cell's curves."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from ... import reporting
from ...common.kinds import has_class_named, instance_of

_NOT_CURVES = ("epoch", "step", "rank", "total_flos", "train_loss", "num_input_tokens_seen")


def _numbers_in(logs: Mapping[str, Any] | None) -> dict[str, Any]:
    def is_number(value: Any) -> bool:
        is_array = instance_of(value, "torch", "Tensor") or has_class_named(value, "ArrayImpl")
        return isinstance(value, numbers.Real) or (is_array and value.shape == ())

    return {str(name): value for name, value in (logs or {}).items() if is_number(value)}


def recording_trainer_logs(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def on_log(self: Any, args: Any, state: Any, control: Any, logs: Any, *more: Any, **options: Any) -> Any:
        wanted = {
            name: value
            for name, value in _numbers_in(logs).items()
            if name not in _NOT_CURVES and not name.endswith(("_runtime", "_per_second", "_time"))
        }
        # A training that is shorter than `logging_steps` logs no loss but its mean, at its end.
        if "train_loss" in logs and not any("loss" in entry for entry in state.log_history):
            wanted["train_loss"] = logs["train_loss"]
        reporting.record(state.global_step, wanted)
        return original(self, args, state, control, logs, *more, **options)

    return on_log


def patch_trainer(callbacks: Any) -> None:
    def print_log(self: Any, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        """The cell leaves out lines with this start, since it draws their numbers. The rank's log keeps them."""
        if state.is_world_process_zero and logs is not None:
            print("[Trainer log]", dict(logs))
            drawn = _numbers_in(logs)
            if others := {name: value for name, value in logs.items() if name not in drawn}:
                print(f"step {state.global_step}: {others}")

    callbacks.CallbackHandler.on_log = recording_trainer_logs(callbacks.CallbackHandler.on_log)
    callbacks.ProgressCallback.on_log = print_log


def recording_lightning_logs(original: Callable[..., Any]) -> Callable[..., Any]:
    """For `log_metrics`, which Lightning calls whether or not the trainer has a logger."""

    @functools.wraps(original)
    def log_metrics(self: Any, *arguments: Any, **options: Any) -> Any:
        logs = _numbers_in(arguments[0] if arguments else options.get("metrics"))
        if not self.trainer.sanity_checking:
            reporting.record(
                self.trainer.global_step, {name: logs[name] for name in logs if name not in _NOT_CURVES[:3]}
            )
        return original(self, *arguments, **options)

    return log_metrics


def patch_lightning(module: Any) -> None:
    module._LoggerConnector.log_metrics = recording_lightning_logs(module._LoggerConnector.log_metrics)


def recording_keras_batches(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def on_train_batch_end(self: Any, batch: int, logs: Any = None) -> None:
        self.batches_reported = getattr(self, "batches_reported", 0) + 1
        reporting.record(self.batches_reported, _numbers_in(logs))
        original(self, batch, logs)

    return on_train_batch_end


def recording_keras_epochs(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def on_epoch_end(self: Any, epoch: int, logs: Any = None) -> None:
        of_validation = {name: value for name, value in _numbers_in(logs).items() if name.startswith("val_")}
        reporting.record(getattr(self, "batches_reported", 0), of_validation)
        original(self, epoch, logs)

    return on_epoch_end


def patch_keras(callbacks: Any) -> None:
    lists = callbacks.CallbackList
    lists.on_train_batch_end = recording_keras_batches(lists.on_train_batch_end)
    lists.on_epoch_end = recording_keras_epochs(lists.on_epoch_end)
