"""Saves a split cell's training now and then, from the notebook's own variables, in the form that ranks save in."""

from __future__ import annotations

import contextlib
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from .. import _core
from ..common import notices
from ..common.cell_format import ForPacking, RunPlace
from ..rank.results import storing
from ..rank.results.run_folder import RunFolder, new_entry
from ..rank.results.savable import Savable
from ..rank.training.trained import Trained


class Autosaves:
    """Counts the cell's steps too. A save that is due waits for the next forward pass, when the loop is at rest."""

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
        self.steps = self._round = self._saved_steps = 0
        self._began_at = self._saved_at = time.monotonic()
        self._due_since: int | None = None
        self._stepping: FrameType | None = None
        self._thread = threading.get_ident()
        self._committing: threading.Thread | None = None

    @contextlib.contextmanager
    def _with_variables(self) -> Iterator[None]:
        """Between saves no variable is held, so that what the user deletes is freed."""
        self._values.update(self._read_variables())
        try:
            yield
        finally:
            self._values.clear()

    def before_step(self, optimizer: Any, frame: FrameType) -> None:
        if self._stepping is not None and any(caller is self._stepping for caller, _ in traceback.walk_stack(frame)):
            return
        if self._interval is not None and threading.get_ident() == self._thread:
            # A compiled step makes no call of a module that could be seen.
            if self._due_since is not None and self.steps > self._due_since + 1:
                self._save()
            with contextlib.nullcontext() if self._trained.has_stepped else self._with_variables():
                self._trained.before_step(optimizer, frame)
        self._stepping = frame

    def after_step(self, frame: FrameType) -> None:
        """An optimizer that steps inside another's step does not count."""
        if frame is not self._stepping:
            return
        self._stepping, self.steps = None, self.steps + 1
        if self._interval is not None and self._trained.has_stepped:
            self._trained.after_step(frame)
            if self._due_since is None and time.monotonic() >= self._saved_at + self._interval:
                self._due_since = self.steps

    def between_steps(self) -> None:
        if self._due_since is not None and threading.get_ident() == self._thread:
            self._save()

    def end(self, has_succeeded: bool) -> None:
        """A run that has a save gets its last step too, so that `recover` never brings back an older model."""
        if self._round and self.steps > self._saved_steps and (has_succeeded or self._stepping is None):
            self._save()
        self._stepping = None
        self._wait()

    def _wait(self) -> None:
        if self._committing is not None:
            self._committing.join()

    def _save(self) -> None:
        self._wait()
        self._due_since, self._round, self._saved_steps = None, self._round + 1, self.steps
        entry = new_entry(_core.Kind.AUTOSAVE, None)
        entry.round, entry.step, entry.milliseconds = (
            self._round,
            self.steps,
            round(1000 * (time.monotonic() - self._began_at)),
        )
        with self._reporting_failure(), self._with_variables():
            savable = Savable(self._values, [], self._cell, self._text, lambda: None)
            savable.add_training(self._trained)
            savable.complete(entry)
            if entry.names:
                commit = storing.to_disk(savable, entry, self._folder, lambda: None)
                self._committing = threading.Thread(target=self._commit, args=(commit, self._round), daemon=True)
                self._committing.start()
        self._saved_at = time.monotonic()

    def _commit(self, commit: Callable[[], None], number: int) -> None:
        with self._reporting_failure():
            commit()
            self._folder.drop_unneeded(number)

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            notices.say(f"an autosave failed, and the one before it stays ({error})")
