"""A cell with `background=`, and one with `into=`."""

from __future__ import annotations

import time
from typing import Any

from IPython.core.error import UsageError

from ... import _core, notices
from ...cell_format import Description
from ...transfer import stored_code
from .. import outgoing, supervise
from ..cell import Cell
from ..environment import environment
from ..user_names import UserNames
from . import panels
from .attaching import attach
from .notes import JobNotes, identity_of


class BackgroundCell(Cell):
    def run(self) -> BaseException | None:
        store, name = _core.JobStore(environment()), self._options.background
        job = store.find(name)
        if job is not None and job.is_running():
            notes = JobNotes.of(job)
            if notes.cell == identity_of(self._options, self._body):
                return self._attach_again(job, notes)
        store.check_is_free(name)
        return super().run()

    def _attach_again(self, job: _core.Job, notes: JobNotes) -> BaseException | None:
        self._view.notice(
            f"this cell has been running as '{job.name}' since {job.started()}, so it attaches; Stop detaches"
        )
        if changed := notes.changed_since(UserNames(self._notebook.shell), notes.settings):
            self._view.notice(
                f"the job does not have what the notebook has since made of {notices.quoted(changed)}. "
                f"To start anew, first run %distributed stop {job.name}"
            )
        return attach(self._notebook, job, self._view)

    def _describe(self, selection: outgoing.Selection) -> Description:
        # The notebook that gets the results may have none of the names that their code needs.
        return {**super()._describe(selection), "kind": "background", "notebook_names": []}

    def _launch(self, selection: outgoing.Selection, request: _core.Request) -> BaseException | None:
        notes = JobNotes.of_new_job(self._options, self._body, selection)
        with supervise.Interrupts() as interrupts:
            self._notebook.session.start_in_background(request, notes.as_text())
            job = _core.JobStore(environment()).open(self._options.background)
            watch, was_stopped = _core.JobWatch(job), False
            self._view.show(shown := watch.refresh())
            while not watch.has_ended() and (was_stopped or not watch.has_begun()):
                for _ in range(interrupts.take()):
                    was_stopped = True
                    job.ask_to_stop()
                time.sleep(0.05)
                if (panel := watch.refresh()) != shown:
                    self._view.show(shown := panel)
        if was_stopped or not watch.has_begun():
            # It ended before it had begun, so the cell itself gives the reason.
            return attach(self._notebook, job, self._view)
        if self._view.has_front_end:
            panels.keep_updating(watch, self._view)
        self._view.finish()
        return None


class InnerCell(Cell):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        name = self._options.into
        job = _core.JobStore(environment()).open(name)
        self._notes = JobNotes.of(job)
        self._is_remote = self._notes.is_remote
        if not job.is_running():
            raise UsageError(f"into={name}: it needs a running job. {job.describe_end()}")
        if self._notes.python != stored_code.PYTHON:
            raise UsageError(
                f"into={name}: the job runs Python {self._notes.python}, and this kernel {stored_code.PYTHON}"
            )

    def _context(self) -> outgoing.Context:
        return outgoing.Context(left_out=set(self._notes.names))

    def _check_result_names(self, selection: outgoing.Selection) -> None:
        """Only the ranks know all their names, and a typo costs nothing here."""

    def _describe(self, selection: outgoing.Selection) -> Description:
        notes = self._notes
        read = set(self._body.usage.reads).union(*(one.needs for one in selection.findings))
        for name in notes.changed_since(selection.values, sorted(read - {*self._options.push, *notes.assigned})):
            notices.say(
                f"the job keeps its own `{name}`, which differs from the notebook's; for that one, add push={name}"
            )
        return {
            **super()._describe(selection),
            "kind": "inner",
            "notebook_names": [],
            "linked": [],
        }
