"""transformers' `Trainer`, as a loop over epochs around a loop over steps.

Its own way of resuming only takes it to the step. That way gives loaders' workers other seeds, and leaves out what
callbacks and subclasses hold, so the state comes from a resume point as any other loop's does.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import pathlib
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from ...common import notices
from ..loops import Loop, Site, State
from ..patches import replaced
from ..state.walk import Scope

_LOADERS = (
    "_load_optimizer_and_scheduler",
    "_load_scaler",
    "_load_rng_state",
    "_load_callback_state",
    "_load_from_checkpoint",
)


def adapt(course: Any, patches: Any, module: Any) -> None:
    # A name that has moved must be missed now, and not in the middle of the user's call.
    wrapped = "set_initial_training_values", "get_batch_samples", "_maybe_log_save_evaluate", "_evaluate"
    operator.attrgetter(*_LOADERS, *wrapped)(module.Trainer)
    operator.attrgetter("init_training_references")(module.TrainerState)
    sites = course.sites_for("Trainer's epochs", "Trainer's steps")

    def around_training(train: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(train)
        def call(trainer: Any, *arguments: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            if options.get("resume_from_checkpoint") is not None and course.keeper is not None:
                notices.say("resume=on leaves a Trainer alone that has been given resume_from_checkpoint")
                return train(trainer, *arguments, **options)
            with _Training(course, module, trainer, *sites).running() as checkpoint:
                return train(trainer, *arguments, **options | checkpoint)

        return call

    patches.replace(module.Trainer, "_inner_training_loop", around_training)


class _Training:
    """One call of a trainer's training loop, whose callbacks it turns into the `Course`'s loops and turns."""

    def __init__(self, course: Any, module: Any, trainer: Any, of_epochs: Site, of_steps: Site) -> None:
        self._course, self._module, self._trainer = course, module, trainer
        self._of_epochs, self._of_steps = of_epochs, of_steps
        self._epochs: Loop | None = None
        self._steps: Loop | None = None
        self._scope = Scope({})
        self._has_epoch_ended = self._skips_evaluation = False

    @contextlib.contextmanager
    def running(self) -> Iterator[dict[str, str]]:
        """Gives the options that take the trainer to the step of the earlier run's point."""
        cls, handler = type(self._trainer), type(self._trainer.callback_handler)
        depth = len(self._course.loops)
        with contextlib.ExitStack() as patches:
            for owner, name, wrap in (
                (handler, "on_train_begin", self._around_beginning),
                (handler, "on_epoch_begin", self._around_epoch),
                (handler, "on_step_end", self._around_step),
                (handler, "on_epoch_end", self._around_end_of_epoch),
                (handler, "on_train_end", self._around_end),
                (cls, "get_batch_samples", self._around_fetch),
                (cls, "_maybe_log_save_evaluate", self._around_logging),
                (cls, "_evaluate", self._around_evaluation),
            ):
                patches.enter_context(replaced(owner, name, functools.partial(self._only_for_ours, wrap)))
            try:
                yield self._checkpoint(patches)
            finally:
                for loop in reversed(self._course.loops[depth:]):
                    self._course.leave(loop, None)

    def _only_for_ours(self, wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
        def call(owner: Any, *arguments: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            run = functools.partial(original, owner, *arguments, **options)
            return wrapper(run) if owner is self._trainer or owner is self._trainer.callback_handler else run()

        return call

    def _checkpoint(self, patches: contextlib.ExitStack) -> dict[str, str]:
        if (outer := self._course.upcoming(self._of_epochs)) is None:
            inner = self._course.upcoming(self._of_steps)
        else:
            inner = self._course.point_inside(outer, self._of_steps)
        if outer is None and inner is None:
            return {}
        epoch, step = (0 if point is None else point.position.turn for point in (outer, inner))
        plan: list[Any] = []

        def note_plan(make_plan: Callable[[], Any]) -> Any:
            plan[:] = make_plan()
            return tuple(plan)

        def own_state(*_: Any) -> Any:
            """The trainer counts in whole epochs, although a stream or a callback may have ended some early."""
            epochs, steps_per_epoch = plan[:2]
            self._trainer.state.global_step = (epochs if epoch < 0 else epoch) * steps_per_epoch + step
            return self._trainer.state

        def from_the_start(note_references: Callable[..., None]) -> Callable[..., None]:
            """By then the trainer has chosen its epoch. What it notes of the step afterwards is as in the first run."""

            def call(state: Any, *arguments: Any) -> None:
                state.global_step = 0
                note_references(state, *arguments)

            return call

        folder = patches.enter_context(tempfile.TemporaryDirectory())
        pathlib.Path(folder, self._module.TRAINER_STATE_NAME).touch()
        notes_plan = functools.partial(self._only_for_ours, note_plan)
        patches.enter_context(replaced(type(self._trainer), "set_initial_training_values", notes_plan))
        patches.enter_context(replaced(self._module.TrainerState, "load_from_json", lambda _: own_state))
        patches.enter_context(replaced(self._module.TrainerState, "init_training_references", from_the_start))
        patches.enter_context(replaced(self._module, "skip_first_batches", lambda _: lambda loader, _count: loader))
        for name in _LOADERS:
            patches.enter_context(replaced(type(self._trainer), name, lambda _: lambda *_, **__: None))
        return {"resume_from_checkpoint": folder}

    def _around_beginning(self, run: Callable[[], Any]) -> Any:
        trainer, frame = self._trainer, sys._getframe(2)
        trainer.control = run()
        # Before version 5, the loss since the last log is a variable of the loop.
        names = {"tr_loss"} & set(frame.f_code.co_varnames)
        self._scope = Scope(frame.f_globals, frame, names, names, {"trainer": trainer})
        self._epochs = epochs = self._course.enter(self._of_epochs)
        if epochs is not None and (point := self._course.begin(epochs, self._scope)) is not None:
            self._course.restore(epochs, point)
            self._skips_evaluation = trainer.args.eval_on_start
        return trainer.control

    def _around_evaluation(self, run: Callable[[], Any]) -> Any:
        skips, self._skips_evaluation = self._skips_evaluation, False
        return None if skips else run()

    def _around_epoch(self, run: Callable[[], Any]) -> Any:
        if (epochs := self._epochs) is not None:
            self._has_epoch_ended = False
            if epochs.is_followed:
                self._course.before_turn(epochs)
            epochs.turn += 1
        return run()

    def _around_fetch(self, run: Any) -> Any:
        if self._epochs is None:
            return run()
        if self._steps is None:
            self._steps = self._course.enter(self._of_steps)
            self._steps.needs_outer_point = True
            if (point := self._course.begin(self._steps, self._scope)) is not None:
                trainer, source, _, *rest = run.args
                whole = functools.partial(run.func, trainer, source, trainer.args.gradient_accumulation_steps, *rest)
                self._course.restore(self._steps, point, whole)
        steps = self._steps
        if steps.is_followed:
            self._course.before_turn(steps)
        if steps.is_late:
            self._course.note_stop(steps)
            self._trainer.control.should_training_stop = True
            return [], None
        fetched = steps.fetch(run)
        steps.turn += 1
        self._course.note_data("the trainer's batch", fetched[0])
        return fetched

    def _around_step(self, run: Callable[[], Any]) -> Any:
        control = run()
        if self._steps is not None and self._course.has_stopped() and not control.should_training_stop:
            self._course.note_stop(self._steps)
            control.should_training_stop = True
        return control

    def _around_end_of_epoch(self, run: Callable[[], Any]) -> Any:
        if self._steps is not None:
            self._course.leave(self._steps, None)
        self._steps, self._has_epoch_ended = None, True
        return run()

    def _around_end(self, run: Callable[[], Any]) -> Any:
        """A notebook's bar fails if it still predicts a time, and the training ends after two steps of this session."""
        for callback in self._trainer.callback_handler.callbacks:
            if (bar := vars(callback).get("training_tracker")) is not None:
                bar.predicted_remaining = None
        return run()

    def _around_logging(self, run: Callable[[], Any]) -> Any:
        result = run()
        epochs, trainer = self._epochs, self._trainer
        if epochs is None or not self._has_epoch_ended or epochs.state is not State.RUNNING:
            return result
        if trainer.control.should_training_stop or epochs.turn >= trainer.state.num_train_epochs:
            self._course.end(epochs)
        return result
