"""transformers' `Trainer` and its subclasses: they count one GPU, and tell the cell of their micro-batches."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from ...common import notices
from ...common.installed import is_installed_file
from ...rank.frameworks import training_logs
from ..state.watch import ABSENT
from .adapting import AdaptedCell

_SWITCH_OF_TRL = "disable_gradient_checkpointing"


def adapt_arguments(cell: AdaptedCell, module: Any) -> None:
    """With several GPUs, a trainer would wrap `DataParallel` and multiply its batch."""
    cell.replace(module.TrainingArguments, "n_gpu", lambda own: property(lambda self: min(1, own.fget(self))))


def adapt_trainer(cell: AdaptedCell, module: Any) -> None:
    cell.replace(module.Trainer, "train", functools.partial(_with_one_gpu, cell))
    cell.replace(module.Trainer, "compute_loss", functools.partial(_wanting_only_the_loss, cell))
    cell.replace(module.Trainer, "get_batch_samples", functools.partial(_beginning_a_step, cell))
    cell.replace(module.Trainer, "training_step", functools.partial(_as_a_micro_batch, cell))
    cell.replace(sys.modules["accelerate"].Accelerator, "backward", functools.partial(_marking_backward, cell))
    cell.replace(module.CallbackHandler, "on_log", training_logs.recording_trainer_logs)


def _with_one_gpu(cell: AdaptedCell, train: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(train)
    def train_on_one(self: Any, *arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        gpus, size = self.args._n_gpu, self.args.train_batch_size
        if gpus > 1 and self._train_batch_size == gpus * size:
            notices.say(
                f"the trainer was made with {gpus} GPUs in sight, which would make its batch {gpus * size}. "
                f"In this cell it trains as on one GPU, with a batch of {size}"
            )
            cell.set_until_the_end(self, "_train_batch_size", size)
        for cls in type(self).__mro__:
            if (switch := getattr(module := sys.modules.get(cls.__module__), _SWITCH_OF_TRL, None)) is not None:
                cell.set_until_the_end(module, _SWITCH_OF_TRL, _leaving_no_trace(switch))
        if isinstance(self.model_wrapped, torch.nn.DataParallel):
            self.model_wrapped = self.model
        try:
            return train(self, *arguments, **options)
        finally:
            cell.relay.end_step()

    return train_on_one


def _leaving_no_trace(switch: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps TRL's switch for checkpoints, and takes back what it leaves in the model's modules.

    Switching checkpoints on again adds a hook each time, so the model would change before each backward pass.
    """

    @contextlib.contextmanager
    def switched(model: Any, *arguments: Any, **options: Any) -> Iterator[None]:
        tables = [table for module in model.modules() for table in (vars(module), module._forward_hooks)]
        before = list(map(dict, tables))
        with switch(model, *arguments, **options):
            entered = list(map(dict, tables))
            yield
            left = list(map(dict, tables))
        for table, original, on_entry, on_exit in zip(tables, before, entered, left, strict=True):
            for name in {*_differing(original, on_entry), *_differing(on_exit, table)}:
                if name in original:
                    table.update({name: original[name]})
                else:
                    table.pop(name, None)

    return switched


def _differing(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> list[Any]:
    return [name for name in {*old, *new} if old.get(name, ABSENT) is not new.get(name, ABSENT)]


def _wanting_only_the_loss(cell: AdaptedCell, compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compute_loss)
    def compute(self: Any, model: Any, inputs: Any, return_outputs: bool = False, *more: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        reads_logits = self.label_smoother is not None or self.compute_loss_func is not None
        reads_more = return_outputs or reads_logits or getattr(self.args, "past_index", -1) >= 0
        try:
            cell.gate.only_loss_of = None if reads_more else model
            return compute_loss(self, model, inputs, return_outputs, *more, **options)
        finally:
            cell.gate.only_loss_of = None

    return compute


def _is_library_code(owner: Any, name: str) -> bool:
    """Whether none of the user's code stands in for the method."""
    functions = [
        vars(holder)[name] for holder in (owner, *type(owner).__mro__) if name in getattr(holder, "__dict__", ())
    ]
    codes = [
        getattr(layer, "__code__", None) for function in functions for layer in (function, inspect.unwrap(function))
    ]
    return all(code is not None and is_installed_file(code.co_filename) for code in codes)


def _beginning_a_step(cell: AdaptedCell, get_batch_samples: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(get_batch_samples)
    def get(self: Any, *arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        batches, *_ = found = get_batch_samples(self, *arguments, **options)
        is_only_library_code = all(_is_library_code(self, name) for name in ("training_step", "compute_loss")) and all(
            _is_library_code(callback, "on_substep_end") for callback in self.callback_handler.callbacks
        )
        are_mappings = all(isinstance(batch, Mapping) for batch in batches)
        cell.relay.begin_step(batches if are_mappings else (), is_only_library_code and self.compute_loss_func is None)
        return found

    return get


def _as_a_micro_batch(cell: AdaptedCell, training_step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(training_step)
    def step(self: Any, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        cell.relay.enter(inputs)
        try:
            loss = training_step(self, model, inputs, *arguments, **options)
        except BaseException:
            cell.relay.end_step()
            raise
        cell.relay.leave()
        return loss

    return step


def _marking_backward(cell: AdaptedCell, backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward)
    def mark(*arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        try:
            cell.relay.is_in_own_backward = sys._getframe(1).f_globals.get("__name__") == "transformers.trainer"
            return backward(*arguments, **options)
        finally:
            cell.relay.is_in_own_backward = False

    return mark
