"""Saves a split cell's training now and then, from the notebook's own variables, in the form that ranks save in."""

from __future__ import annotations

import contextlib
import itertools
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from .. import _core
from ..common import notices
from ..common.cell_format import ForPacking, RunPlace
from ..rank.results import storing
from ..rank.results.run_folder import RunFolder, new_entry
from ..rank.results.savable import Savable
from ..rank.results.saving import LONG_CELL
from ..rank.training.hand_updates import HandUpdates
from ..rank.training.landing import Landing
from ..rank.training.trained import Trained

_REMINDER = signal.SIGRTMIN + 4


class Autosaves:
    """Counts a split cell's steps, and saves its training at intervals and at its end.

    A save that is due waits for the start of the loop's next turn, as a rank's does. If the cell has gone on to other
    work and no turn comes, a signal makes it save wherever it is.
    """

    def __init__(
        self,
        variables: Callable[[], Mapping[str, Any]],
        cell: ForPacking,
        text: str,
        place: RunPlace,
        minutes: float | None,
    ) -> None:
        self._read_variables, self._cell, self._text = variables, cell, text
        self._folder = RunFolder(place, text)
        self._interval = None if minutes is None else 60 * minutes
        self._values: dict[str, Any] = {}
        self._trained = Trained(self._values, set(variables()), keeps_ended_calls=False)
        self._hand_updates = HandUpdates(self, self._trained)
        self.steps = self._round = self._saved_steps = 0
        self._began_at = self._saved_at = time.monotonic()
        self._landing = Landing(lambda: self.steps, self._watch)
        self._stepping: FrameType | None = None
        """The frame of the optimizer's step that is running."""
        self._is_computing = False
        """Whether the running step is in the first call of its closure, and so has changed nothing yet."""
        self._thread = threading.get_ident()
        self._committing: threading.Thread | None = None
        self._has_ended, self._is_saving = threading.Event(), False
        self._stepped_at, self._longest_step = self._began_at, 0.0
        self._reminding: threading.Thread | None = None
        self._handler_before: Any = None
        self.is_at_rest: Callable[[], bool] = lambda: True
        """False while a shared call has put some of the model's state aside."""
        self.skipped_steps: Callable[[], int] = lambda: 0
        """Those that an earlier run has made, if the cell goes on from a resume point."""
        self.want_next_call: Callable[[], None] = lambda: None
        """Makes the next call of a module reach `before_pass`, even if the module is tiny."""

    def _watch(self, _arrive: Callable[[], None]) -> Callable[[], None]:
        self.want_next_call()
        return lambda: None

    @contextlib.contextmanager
    def _with_variables(self) -> Iterator[None]:
        """Between saves no variable is held, so that what the user deletes is freed."""
        self._values.update(self._read_variables())
        try:
            yield
        finally:
            self._values.clear()

    def before_step(self, optimizer: Any, frame: FrameType) -> bool:
        """Returns False for an optimizer that steps inside another's step."""
        if self._stepping is not None and any(caller is self._stepping for caller, _ in traceback.walk_stack(frame)):
            return False
        if self._interval is not None and threading.get_ident() == self._thread:
            self.before_pass()
            if self._trained.has_stepped:
                self._trained.before_step(optimizer, frame)
            else:
                with self._with_variables():
                    self._trained.before_step(optimizer, frame)
        self._stepping, self._is_computing = frame, False
        return True

    def computing(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a step's closure, to know when it runs. Lightning runs its forward and backward pass in there."""
        calls = itertools.count()

        def call(*arguments: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            self._is_computing = next(calls) == 0
            result = closure(*arguments, **options)
            self._is_computing = False
            return result

        return call

    def after_step(self, optimizer: Any, frame: FrameType) -> None:
        if frame is not self._stepping:
            return
        self._stepping, self.steps = None, self.steps + 1
        if self._interval is not None and self._trained.has_stepped:
            self._trained.after_step(frame)
            self._hand_updates.after_optimizer_step(self.steps)
            self._note_step(self._interval)
            self._landing.after_update(optimizer)

    def wants_next_pass(self) -> bool:
        return self._hand_updates.wants_next_pass()

    def around_backward(self, roots: Iterable[Any], frame: FrameType) -> contextlib.AbstractContextManager[None]:
        """Keras, fastai and hand-written updates have no optimizer of torch's, so their passes count as steps."""
        with contextlib.nullcontext() if self._trained.has_stepped else self._with_variables():
            self._hand_updates.before_backward(roots, frame)
        return self._hand_updates.counting()

    def may_count_passes(self) -> bool:
        return self._interval is not None and self._stepping is None and threading.get_ident() == self._thread

    def before_pass(self) -> None:
        """Makes a save that is waiting for the loop's next turn.

        It is called before a module's call, and also before a backward pass or a step, since a compiled step or bare
        tensors make no call that is seen.
        """
        if self._landing.is_near and threading.get_ident() == self._thread:
            self._landing.arrive()

    def count_passes(self, passes: int) -> None:
        self.steps = passes
        self._note_step(self._interval or 0)
        self._landing.after_step(0, is_last=True)

    def _note_step(self, interval: float) -> None:
        now = time.monotonic()
        self._stepped_at, self._longest_step = now, max(now - self._stepped_at, 0.9 * self._longest_step)
        if now >= self._saved_at + interval and not self._landing.is_due():
            self._landing.choose(self._landing.hold(), self._save_between_steps)
        if self._reminding is None and threading.get_ident() == threading.main_thread().ident == self._thread:
            self._handler_before = signal.signal(_REMINDER, self._on_reminder)
            self._reminding = threading.Thread(target=self._remind, args=(interval,), daemon=True)
            self._reminding.start()

    def _save_between_steps(self) -> None:
        """Saves, and begins the next interval.

        A reminder's save begins none, since it may hold averaged weights that an evaluation has swapped in for a while.
        """
        self._save()
        self._saved_at = time.monotonic()

    def _remind(self, interval: float) -> None:
        while not self._has_ended.wait(min(1.0, interval)):
            due_at = max(self._saved_at + interval, self._stepped_at + 1 + 3 * self._longest_step)
            if self.steps > self._saved_steps and time.monotonic() >= due_at:
                signal.pthread_kill(self._thread, _REMINDER)

    def _on_reminder(self, *_: Any) -> None:
        is_busy = self._is_saving or self._stepping is not None or self._has_ended.is_set() or bool(self._values)
        if self.steps > self._saved_steps and not is_busy and self.is_at_rest():
            self._save()

    def end(self, error: BaseException | None) -> bool:
        """Makes the last save, as a rank does. Returns whether the cell has trained enough to need one."""
        self._has_ended.set()
        if self._reminding is not None:
            self._reminding.join()
            # A reminder that is still on its way would otherwise end the kernel.
            signal.signal(_REMINDER, self._handler_before or signal.SIG_IGN)
        is_long = self._round > 0 or time.monotonic() - self._began_at >= LONG_CELL
        if is_worth_saving := is_long and self._trained.has_stepped:
            entry = self._new_entry(_core.Kind.UNPULLED if error is None else _core.Kind.CUT_SHORT)
            entry.is_mid_step = error is not None and self._stepping is not None and not self._is_computing
            self._wait_for_commit()
            with self._trained.as_before(None if error is None else error.__traceback__):
                self._write(entry)
        self._stepping = None
        self._wait_for_commit()
        return is_worth_saving

    def _wait_for_commit(self) -> None:
        if self._committing is not None:
            self._committing.join()

    def _save(self) -> None:
        try:
            self._is_saving = True
            self._wait_for_commit()
            self._round, self._saved_steps = self._round + 1, self.steps
            entry = self._new_entry(_core.Kind.AUTOSAVE)
            entry.round = self._round
            self._write(entry)
        finally:
            self._is_saving = False

    def _new_entry(self, kind: _core.Kind) -> _core.Entry:
        entry = new_entry(kind, None)
        entry.step = self.steps + self.skipped_steps() if self.steps else 0
        entry.milliseconds = round(1000 * (time.monotonic() - self._began_at))
        return entry

    def _write(self, entry: _core.Entry) -> None:
        with self._reporting_failure(), self._with_variables():
            savable = Savable(self._values, [], self._cell, self._text, lambda: None)
            savable.add_training(self._trained)
            savable.complete(entry)
            savable.add_weights_of_unsaved_holders()
            if not entry.round and not entry.trained:
                # A loop over folds ends with no model, and its scores are then all that it trained.
                entry.names, entry.trained = [*entry.names, *entry.changed], entry.changed
                entry.small_names = [name for name in entry.small_names if name not in entry.changed]
            if entry.names:
                commit = storing.to_disk(savable, entry, self._folder, lambda: None)
                self._committing = threading.Thread(target=self._commit, args=(commit, self._round), daemon=True)
                self._committing.start()

    def _commit(self, commit: Callable[[], None], round_number: int) -> None:
        with self._reporting_failure():
            commit()
            self._folder.drop_unneeded(round_number)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        """Turns an error into a notice, since a failed save must not end the training."""
        try:
            yield
        except Exception as error:
            notices.say(f"an autosave failed, and the one before it stays ({error})")
