"""Follows what this rank trains, from the first step on."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Container, Mapping
from types import FrameType, TracebackType
from typing import Any

from ...common import notices
from ...transfer.scan import TransferError
from .. import frameworks, gpu_work
from . import tensors
from .baseline import Baseline
from .calls import Calls, Scope
from .stepped import Stepped
from .variables import Variables


class Trained:
    """What a save needs to know about the training: the stepped tensors, the variables, and what has changed.

    A step costs it one look-up. The variables are read at a cell's first step, and then only for a save.
    """

    def __init__(self, values: Mapping[str, Any], of_notebook: Container[str], keeps_ended_calls: bool = True) -> None:
        self._values, self.of_notebook = values, of_notebook
        self.stepped = Stepped()
        self.baseline = Baseline(self.stepped)
        self._calls = Calls(values, self.stepped, keeps_ended_calls)
        self.has_stepped = False
        """Whether the current cell has made a step."""
        self.is_unsaved = False
        self.unsaved_seconds = 0.0
        """How long the cells took that have trained since the last save."""
        self._awaiting_first_step: list[Any] = []
        self._needs_hooks = keeps_ended_calls
        self._next_check_at = 0.0
        self._on_first_step: Callable[[Variables], None] = lambda variables: None
        self._before_release: Callable[[], None] = lambda: None

    def begin_cell(self, on_first_step: Callable[[Variables], None], before_release: Callable[[], None]) -> None:
        """`on_first_step` may refuse the cell, and `before_release` can still save what a function has left behind."""
        self._on_first_step, self._before_release, self.has_stepped = on_first_step, before_release, False

    def before_step(self, optimizer: Any, frame: FrameType) -> None:
        if not (self.has_stepped and self.stepped.is_known(optimizer)):
            if self.stepped.is_new(optimizer):
                self._make_room()
            self.stepped.add_optimizer(optimizer)
            self.note_stepped(tensors.stepped_by(optimizer), frame)

    def note_stepped(self, stepped: list[Any], frame: FrameType) -> None:
        """For tensors that are about to be stepped, or that a loop is known to update by hand."""
        try:
            if self._calls.ended() and any(tensor not in self.stepped for tensor in stepped):
                self._make_room()
            if self.stepped.add(stepped):
                self._awaiting_first_step += stepped
            self.is_unsaved = True
            self._calls.watch(frame)
            if self._needs_hooks:
                self._needs_hooks = False
                frameworks.load("optimizers").call_when_memory_is_wanted(self._make_room)
            if not self.has_stepped:
                self.has_stepped = True
                self._take_baseline()
        except TransferError:
            raise
        except Exception as error:
            notices.say(f"a save may lack some of what is being trained ({type(error).__name__}: {error})")

    def _take_baseline(self) -> None:
        # Reading a GPU would spoil a graph that is being captured. Without a baseline, all counts as changed.
        if not gpu_work.is_capturing():
            variables = self.variables()
            self.baseline.take(variables)
            self._on_first_step(variables)

    def after_step(self, frame: FrameType) -> None:
        self.is_unsaved = True
        if self._awaiting_first_step:
            stepped, self._awaiting_first_step = self._awaiting_first_step, []
            self.stepped.note_first_step([] if gpu_work.is_capturing() else stepped)
        self._calls.after_step(frame)

    def note_failure(self, trace: TracebackType | None) -> None:
        self._calls.note_failure(trace)

    def as_before(self, trace: TracebackType | None) -> contextlib.AbstractContextManager[None]:
        return self._calls.as_before(trace)

    def variables(self, prefers_ended: bool = False) -> Variables:
        """The notebook's names come first, so that the way to a value starts in the notebook wherever it can."""
        names = [name for name in list(self._values) if isinstance(name, str) and name.isidentifier()]
        names = sorted(
            (name for name in names if not name.startswith("__")), key=lambda name: name not in self.of_notebook
        )
        ended, running = self._calls.ended(), self._calls.running()
        of_calls = [*ended, *running] if prefers_ended else [*running, *ended]
        return Variables([Scope(None, {name: self._values.get(name) for name in names}, True), *of_calls], self.stepped)

    def would_lose_weights(self) -> bool:
        """Whether only calls that have ended hold some of the unsaved tensors. Asking takes at most 2% of the time."""
        began_at = time.monotonic()
        if began_at < self._next_check_at:
            return False
        scopes = [Scope(None, dict(self._values), False), *self._calls.running()]
        living = Variables(scopes, self.stepped)
        held = {id(parameter) for model in living.models for parameter in tensors.parameters_of(model)}
        is_lost = any(id(tensor) not in held and tensor not in living.graph for tensor in self.stepped.unsaved())
        self._next_check_at = began_at + 50 * (time.monotonic() - began_at)
        return is_lost

    def _make_room(self) -> None:
        """Holding a model or an optimizer must never be why the next one does not fit."""
        if self._calls.ended():
            self._before_release()
            self.release()

    def release(self) -> None:
        self._calls.release()
        self._awaiting_first_step = []

    def note_saved(self) -> None:
        self.stepped.note_safe()
        self.is_unsaved, self.unsaved_seconds = False, 0
