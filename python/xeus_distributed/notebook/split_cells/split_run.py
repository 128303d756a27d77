"""What goes on around a split cell's code: its helpers, its curves, its autosaves and its account."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ... import _core, record, reporting
from ...common import advice, notices
from ...common.cell_format import ForPacking, notes_as_text
from ...common.import_hooks import when_imported
from ...common.private_names import relied_on
from ...splitting.autosaves import Autosaves
from ...splitting.curves import Curves
from ..environment import new_request
from ..front_end.view import View
from ..notebook import Notebook
from ..runs import noting, settings
from ..runs.own_text import OwnText
from ..supervise import Interrupts
from ..text.body import Body
from ..user_names import UserNames, is_result
from .helpers import Helpers
from .load import LoadTable

if TYPE_CHECKING:
    from ...splitting.patching import PatchedTorch
    from ...splitting.resumed import SplitCourse

_REFRESH_EVERY = 0.2
_SHOW_LIFE_EVERY = 11


class SplitRun:
    """A context manager for the cell's code. It imports nothing of torch before that code has."""

    def __init__(
        self, notebook: Notebook, options: _core.Options, body: Body, note_plain_code: Callable[[], None], is_cell: bool
    ) -> None:
        self._notebook, self._options, self._view = notebook, options, View(notebook.shell)
        notices.begin_anew()
        self.helpers = Helpers(notebook, options, note_plain_code)
        variables, own_text = self._variables(), OwnText(notebook.tracker.cells.typed)
        inputs = settings.reached_from([*body.usage.reads, *body.usage.of_functions], variables)
        self._store = noting.store_for(options)
        place = noting.place_of_new_run(options, self._store, body, inputs, 0, own_text)
        self._body, self._work = body, None
        self.course: SplitCourse | None = None
        if is_cell and (options.resume or options.stop_after is not None):
            from ...splitting.resumed import SplitCourse

            plan, self._work = notebook.works.plan(body, options, place, {}, time.time())
            self.course = SplitCourse(plan, place, body.text)
        self._name, request = place["name"], new_request(options, [])
        request.notes, request.run_id = notes_as_text(place["notes"], body.text), place["notes"]["id"]
        self._host = _core.NotebookHost(request)
        self._curves = Curves(self._host, self._refresh)
        cell = ForPacking(
            kind="ordinary", directory=os.getcwd(), assigned=list(body.usage.assigned), pull=[], gather=[], loans=[],
            gpus_of_pulled={}, notebook_names=[],
        )  # fmt: skip
        self._autosaves = Autosaves(self._variables, cell, body.text, place, options.autosave)
        if self.course is not None:
            self._autosaves.skipped_steps = self.course.skipped_steps
        self._torch: PatchedTorch | None = None
        self._load = LoadTable(notebook.shell)
        self._is_open = self._has_said_why = False
        self._calls_fit = "fit" in body.usage.attributes
        self._pid, self._refresh_at, self._show_life_at = os.getpid(), 0.0, 0.0

    def _variables(self) -> dict[str, Any]:
        return {name: value for name, value in UserNames(self._notebook.shell).items() if not is_result(name)}

    def __enter__(self) -> None:
        self._running = self._host.start(self._notebook.session, False)
        self._is_open = True
        reporting.record_with(self._curves.record)
        when_imported("torch", self._patch)
        if self._calls_fit:
            when_imported("keras", self._check_back_end)

    def _check_back_end(self, keras: Any) -> None:
        if self._is_open and (name := keras.config.backend()) != "torch":
            self._view.notice(
                f"Keras runs on {name}, and split= shares only torch's work. "
                'Set os.environ["KERAS_BACKEND"] = "torch" before the first import of Keras'
            )

    @relied_on("torch", "split= shares nothing")
    def _patch(self, _torch: Any) -> None:
        if self._is_open:
            from ...splitting import torch_names

            torch_names.require()
            from ...splitting.patching import PatchedTorch

            self._torch = PatchedTorch(self.helpers, self._options.split == "always", self._autosaves, self._refresh)
            if self.course is not None:
                self.course.follow(self._torch)

    def _refresh(self) -> None:
        if time.monotonic() >= self._refresh_at:
            self._refresh_at = time.monotonic() + _REFRESH_EVERY
            self._curves.hand_over(waits=False)
            self._show(self._running.wait(0)[0])
            if time.monotonic() >= self._show_life_at:
                self._show_life_at = time.monotonic() + _SHOW_LIFE_EVERY
                self._host.show_life()
            self.helpers.why_ended()
            if self._torch is not None and self._view.has_front_end:
                with self._view.despite_errors():
                    self._load.refresh(self._torch, self.helpers.gpus)
            # A long cell must not run for hours before it says that it uses one GPU.
            if self._torch is not None and not self._has_said_why and self._torch.gate.account.has_only_run_whole():
                self._has_said_why = True
                self._give_account(self._torch)

    def _give_account(self, patched: PatchedTorch) -> None:
        crew = patched.sharer.crew
        for line in patched.gate.account.lines("GPUs" if crew and crew.device.type == "cuda" else "processes"):
            self._view.notice(line)

    def _show(self, outputs: list[tuple[str, str, str, int]]) -> None:
        """A cell that reports nothing has no panel, as a plain cell has none."""
        self._view.show([output for output in outputs if output[0] != "live" or self._curves.has_numbers])

    def __exit__(self, _kind: Any, error: BaseException | None, _trace: Any) -> None:
        if os.getpid() != self._pid:
            return
        # A second Stop must not leave torch patched or a helper running.
        with Interrupts() as interrupts:
            self._is_open = False
            reporting.record_with(None)
            with contextlib.ExitStack() as ending:
                ending.callback(self._finish, error)
                ending.callback(self._note_end_of_work, error)
                ending.callback(self._save, error)
                ending.callback(self.helpers.stop)
                if self._torch is not None:
                    self._torch.close()
        if interrupts.take() and error is None:
            raise KeyboardInterrupt

    def _note_end_of_work(self, error: BaseException | None) -> None:
        if self.course is not None:
            works, has_failed = self._notebook.works, error is not None or self.course.was_interrupted()
            works.note_end(self._work, self._body, self._options, has_failed, self.course.is_partial)

    def _save(self, error: BaseException | None) -> None:
        if self._autosaves.end(error) and self._store is not None:
            # A save that failed has said so, and may have left no folder.
            with contextlib.suppress(_core.Refusal):
                line = self._notebook.recovery.note_split_run(self._store.open(self._name))
                if line and error is not None and not advice.show_below_error(line):
                    self._view.notice(line)
            _core.keep_within_budget(self._store)

    def _finish(self, error: BaseException | None) -> None:
        session, patched = self._notebook.session, self._torch
        self._curves.hand_over(waits=error is None)
        # Lightning answers a Stop with an exit.
        cause = error.__context__ if isinstance(error, SystemExit) else error
        self._host.end("" if error is None else type(error).__name__, isinstance(cause, KeyboardInterrupt))
        is_finished = False
        while not is_finished:
            outputs, is_finished = self._running.wait(0)
            self._show(outputs)
        if self._curves.has_numbers:
            self._view.finish()
        (own,) = record.ranks_of(session.finish(self._running, not self.helpers.has_logs).tasks)
        crew = None if patched is None else patched.sharer.crew
        state = "failed" if patched is not None and patched.sharer.has_lost_helper else "done"
        helpers = [record.Rank(rank, pid, state, own.duration) for rank, pid in enumerate(crew.pids if crew else (), 1)]
        shared = 0.0 if patched is None else patched.gate.account.part
        record.remember(session.log_folder, [own, *helpers], self._running.take_metrics(), shared)
        del self._running
        self._torch = None
        if "torch" not in sys.modules and error is None:
            self._view.notice(
                "nothing was shared: split= shares the calls of torch's modules, and the cell did not use torch"
            )
        elif patched is not None and (shared or (error is None and not self._has_said_why)):
            self._give_account(patched)
