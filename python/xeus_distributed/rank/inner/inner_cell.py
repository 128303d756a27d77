"""Runs a cell with `into=` between two steps of this rank's job. Whatever the cell does, the job goes on."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from importlib import invalidate_caches

from ... import _core
from ...common.cell_format import Description
from ...transfer import parcel
from ...transfer.names import names_in
from .. import ending, errors, execution, frameworks, link, messages, rewrite
from ..map_team import MapTeam
from ..results import expressions, owed
from ..results.run_folder import new_entry
from . import side_effects
from .inner_names import InnerNames
from .job_objects import JobObjects
from .sent_copies import SentCopies
from .steps import Steps


class _Stopped(KeyboardInterrupt):
    """A Stop of this cell, and not of the job."""


class InnerCell:
    """One cell with `into=` in this rank. The main thread runs it while it waits between two of the job's steps."""

    def __init__(self, order: messages.RunCell, description: Description, folder: str, names: InnerNames) -> None:
        self.number = order.cell
        self._order, self._description, self._folder, self._names = order, description, folder, names
        self._link = link.CellLink(order.cell, description["serial"], description["token"])
        self._link.team = MapTeam(order.cell, description, None, names.values)
        self._is_interruptible = False
        self._was_stopped = False
        self._value = b""
        self._changes: list[str] = []

    def start(self, steps: Steps, job_is_stopping: threading.Event) -> None:
        """Hands the cell to the waiting main thread. Call it on the listener's thread."""
        if not self._order.selected:
            self._finish()
        elif not steps.run_while_waiting(lambda: self._run(job_is_stopping)):
            link.send(messages.Error(self.number, "it was interrupted while it waited for this cell", "", "", 1))
            self._finish()

    def interrupt(self) -> None:
        """Stops the cell. A signal's handler calls this on the main thread."""
        self._was_stopped = True
        if self._is_interruptible:
            self._is_interruptible = False
            raise _Stopped

    def _run(self, job_is_stopping: threading.Event) -> None:
        # The supervisor tells the two cells' output apart by where it stands among the reports.
        ending.flush_streams()
        self._link.open()
        try:
            link.catch_up()
            with contextlib.ExitStack() as afterwards, self._interruptible(True):
                self._run_body(afterwards)
        except BaseException as error:
            if link.is_rank() and errors.exit_code_of(error) != 0:
                link.send(errors.describe(self.number, error))
            # A Stop of the whole job has to reach the job's code. Its order arrives just after its signal.
            if type(error) is KeyboardInterrupt and job_is_stopping.wait(1):
                raise
        finally:
            self._is_interruptible = False
            ending.flush_streams()
            # A fork that the cell made must not go on as a second copy of the rank.
            if not link.is_rank():
                os._exit(0)
            self._finish()
            link.catch_up()

    def _run_body(self, afterwards: contextlib.ExitStack) -> None:
        """Runs the cell, and leaves its clean-up to `afterwards`, which no Stop interrupts."""
        description = self._description
        source = execution.register(description, self._order.source)
        invalidate_caches()
        code = execution.compile_cell(description, source, os.path.join(self._folder, self._order.module))
        wanted = description["pull"] + description["gather"]
        with self._interruptible(False):
            scope = afterwards.enter_context(self._names.for_cell(code, self._changes))
        # A cell that uses no name can reach nothing, and need not pay for the search.
        reaches_job = names_in(code).attributes - {rewrite.VALUE} or wanted or self._order.data_path
        objects = JobObjects(self._names.roots() if reaches_job else {})
        with self._interruptible(False):
            afterwards.enter_context(side_effects.undone(objects, self._changes))
        if description["needs_shell"]:
            execution.provide_shell(self._folder)
            afterwards.enter_context(execution.magics_in(self._folder, scope))
        parcel.import_submodules(description["imports"])
        copies = SentCopies(self._names, objects)
        copies.receive(self._order.data_path, description["push"], scope)
        # sys.exit() ends a cell early, and its results still count.
        with self._guarding_collectives():
            with errors.unless_clean_exit():
                self._value = execution.execute(description, code, scope)
            computed = expressions.evaluate(description, scope)
        scope.use_what_functions_read()
        copies.check_for_changes(wanted)
        if wanted:
            entry = new_entry(_core.Kind.RESULTS, self._order.trial)
            owed.hand_over(self._order, description, scope.for_results(wanted) | computed, entry, None)

    def _finish(self) -> None:
        # The supervisor keeps these lines, to say what a restart undoes.
        changes = "\n".join(self._changes).encode(errors="replace")
        self._link.close(messages.Finished(self.number, False, False, self._value, changes, ""))

    @contextlib.contextmanager
    def _interruptible(self, inside: bool) -> Iterator[None]:
        outside = self._is_interruptible
        try:
            self._allow_interrupt(inside)
            yield
        finally:
            self._is_interruptible = outside
        self._allow_interrupt(outside)

    def _allow_interrupt(self, allowed: bool) -> None:
        self._is_interruptible = allowed
        if self._was_stopped:
            self.interrupt()

    def _guarding_collectives(self) -> contextlib.AbstractContextManager[None]:
        collectives = frameworks.loaded_collectives()
        if collectives is None or not collectives.has_peers():
            return contextlib.nullcontext()
        return frameworks.load("guarded_collectives").guarded_by(self._permission_for)

    @contextlib.contextmanager
    def _permission_for(self, call: str) -> Iterator[None]:
        # Once the peers have been told to go ahead, this rank has to make the call too.
        with self._interruptible(False), link.new_request() as (request, answers):
            link.send(messages.BeforeCollective(self.number, request, call))
            if refusal := answers.get().text:
                raise RuntimeError(f"{call} was not started, since it would have broken the job: {refusal}")
            yield
