"""A cell with `background=`, and one with `into=`."""

from __future__ import annotations

import collections
import dataclasses
import time
from typing import Any

from IPython.core.error import UsageError

from ... import _core
from ...common import notices
from ...common.cell_format import Description
from ...transfer import references, stored_code
from ...transfer.pickler import Pickler
from .. import supervise
from ..cell import Cell
from ..environment import environment
from ..sending import outgoing
from . import origins, panels
from .attaching import attach
from .notes import JobNotes

_assigned_inside: dict[str, dict[str, references.Reference]] = collections.defaultdict(dict)
"""For each job, the names that cells with `into=` assigned, with what the notebook had under them then."""


class BackgroundCell(Cell):
    """A cell with `background=`. It starts the job and returns, or attaches if the job already runs this cell."""

    def run(self) -> BaseException | None:
        store, name = _core.JobStore(environment(), self._options.store), self._options.background
        job = store.find(name)
        is_same = job is not None and job.is_running() and JobNotes.of(job).is_of(self._body)
        self._running = job if is_same else None
        if not is_same:
            store.check_is_free(name)
        return super().run()

    def _run(self, selection: outgoing.Selection) -> BaseException | None:
        if (job := self._running) is None:
            return super()._run(selection)
        inputs, weights = JobNotes.of(job).differences(self._new_notes(selection))
        if inputs:
            raise UsageError(
                f"the job '{job.name}' is running this cell with other values of {', '.join(inputs)}. "
                f"To follow that job, run %distributed attach {job.name}. "
                f"To run this one, give it another name, or first run %distributed stop {job.name}"
            )
        self._view.notice(
            f"this cell has been running as '{job.name}' since {job.started()}, so it attaches; Stop detaches"
        )
        if weights:
            self._view.notice(
                f"the job began with other weights in {', '.join(weights)} than the notebook has now. "
                f"To start from these, first run %distributed stop {job.name}"
            )
        return attach(self._notebook, job, self._view)

    def _describe(self, selection: outgoing.Selection) -> Description:
        # The notebook that gets the results may have none of the names that their code needs.
        return {**super()._describe(selection), "kind": "background", "notebook_names": []}

    def _notes_of_job(self, selection: outgoing.Selection) -> dict[str, Any]:
        return dataclasses.asdict(self._new_notes(selection))

    def _new_notes(self, selection: outgoing.Selection) -> JobNotes:
        return JobNotes.of_new_job(self._options, self._body, selection, self._own_text)

    def _launch(self, selection: outgoing.Selection, request: _core.Request) -> BaseException | None:
        _assigned_inside.pop(self._options.background, None)
        with supervise.Interrupts() as interrupts:
            self._notebook.session.start_in_background(request)
            job = _core.JobStore(environment(), self._options.store).open(self._options.background)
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
            # The job ended before it had begun, so the cell itself gives the reason.
            return attach(self._notebook, job, self._view)
        if self._view.has_front_end:
            panels.keep_updating(watch, self._view)
        self._view.finish()
        return None


class InnerCell(Cell):
    """A cell with `into=`, which runs in a background job's ranks between two steps."""

    has_run_folder = False

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        name = self._options.into
        job = _core.JobStore(environment(), self._options.store).open(name)
        if not job.is_background():
            raise UsageError(f"into={name}: that is a foreground cell's run, and no background job")
        self._notes = JobNotes.of(job)
        self._is_remote = self._notes.is_remote
        if not job.is_running():
            raise UsageError(f"into={name}: it needs a running job. {job.describe_end()}")
        if self._notes.python != stored_code.PYTHON:
            raise UsageError(
                f"into={name}: the job runs Python {self._notes.python}, and this kernel {stored_code.PYTHON}"
            )

    def run(self) -> BaseException | None:
        if (error := super().run()) is None:
            values, stored = self._notebook.shell.user_ns, self._body.usage.stored
            _assigned_inside[self._options.into].update((name, references.to(values.get(name))) for name in stored)
        return error

    def _context(self) -> outgoing.Context:
        values, marks = self._notebook.shell.user_ns, _assigned_inside[self._options.into]
        newer_inside = {name for name, mark in marks.items() if mark() is values.get(name)}
        return outgoing.Context(left_out={*self._notes.names, *newer_inside})

    def _check_result_names(self, selection: outgoing.Selection) -> None:
        """Checks nothing: only the ranks know all their names, and a typo costs nothing here."""

    def _pack(self, selection: outgoing.Selection, values: dict[str, Any]) -> _core.MemoryFile | None:
        return self._write(selection, values, origins.describe(values, selection.values), Pickler) if values else None

    def _describe(self, selection: outgoing.Selection) -> Description:
        notes = self._notes
        read = set(self._body.usage.reads).union(*(findings.needs for findings in selection.findings))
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
