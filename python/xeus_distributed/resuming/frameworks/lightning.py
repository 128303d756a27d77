"""Lightning's loop over epochs. All of its progress is in the trainer's objects, which a resume point puts back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..loops import State
from ..state.walk import Scope


def adapt(course: Any, patches: Any, module: Any) -> None:
    of_epochs, of_batches = course.sites_for("Lightning's epochs", "Lightning's batches")

    def around_fit(run: Callable[[Any], None], fit: Any) -> None:
        __tracebackhide__ = True
        epochs = course.enter(of_epochs)
        try:
            run(fit)
        finally:
            if epochs is not None:
                course.leave(epochs, None)

    def after_start(start: Callable[[Any], None], fit: Any) -> None:
        start(fit)
        scope = Scope({}, given={"trainer": fit.trainer})
        if (epochs := course.current(of_epochs)) is None:
            return
        numbered = [logger for logger in fit.trainer.loggers if type(vars(logger).get("_version")) is int]
        if (point := course.begin(epochs, scope)) is not None:
            course.restore(epochs, point)
            # A logger has taken the next free number for its folder, and the logs are in the first run's.
            for logger, version in zip(numbered, point.position.facts["versions"], strict=False):
                logger._version = version
        epochs.facts["versions"] = [logger.version for logger in numbered]

    def around_test(is_done: Callable[[Any], bool], fit: Any) -> bool:
        if (has_ended := is_done(fit)) or (epochs := course.current(of_epochs)) is None or epochs.scope is None:
            return has_ended
        if epochs.state is State.RUNNING and (
            epochs.is_late or (epochs.is_followed and not course.before_turn(epochs))
        ):
            course.note_stop(epochs)
        epochs.turn += 1
        return epochs.state is not State.RUNNING

    def around_epoch(run: Callable[[Any], None], fit: Any) -> None:
        __tracebackhide__ = True
        if (batches := course.enter(of_batches)) is None:
            return run(fit)
        batches.is_followed = True
        try:
            run(fit)
        finally:
            course.leave(batches, None)

    def around_batch(advance: Callable[..., None], loop: Any, *arguments: Any) -> None:
        __tracebackhide__ = True
        if (batches := course.current(of_batches)) is not None and batches.state is State.STOPPED:
            raise StopIteration
        advance(loop, *arguments)
        if batches is not None:
            batches.turn += 1
            if not course.before_turn(batches) and not loop.batch_progress.is_last_batch:
                course.note_stop(batches)
                # Lightning then validates, which its callbacks expect at the end of an epoch.
                loop.trainer.should_stop = True

    def before_end(end: Callable[[Any], None], fit: Any) -> None:
        if (epochs := course.current(of_epochs)) is not None and epochs.state is State.RUNNING:
            course.end(epochs)
        end(fit)

    def before_transfer(transfer: Callable[..., Any], model: Any, batch: Any, *arguments: Any, **options: Any) -> Any:
        course.note_data("Lightning's batch", batch)
        return transfer(model, batch, *arguments, **options)

    fit = module._FitLoop
    for owner, name, wrapper in (
        (fit, "run", around_fit),
        (fit, "on_run_start", after_start),
        (fit, "advance", around_epoch),
        (fit, "on_run_end", before_end),
        (module._TrainingEpochLoop, "advance", around_batch),
        (module.pl.LightningModule, "_on_before_batch_transfer", before_transfer),
    ):
        patches.replace(owner, name, functools.partial(_method, wrapper))
    patches.replace(fit, "done", lambda done: property(_method(around_test, done.fget)))


def _method(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        return wrapper(original, *arguments, **options)

    return call
