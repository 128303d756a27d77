"""One `%%distributed` cell, from its checked text to its results or its error."""

from __future__ import annotations

import base64
import contextlib
import functools
import itertools
import json
import os
import pickle
import re
import time
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from .. import _core
from ..common import notices
from ..common.cell_format import (
    BOOKKEEPING,
    ITEMS,
    SETUPS,
    Description,
    Notes,
    Resuming,
    is_edit,
    notes_as_text,
    package_for,
)
from ..common.import_entries import packages_of
from ..common.kinds import stage_of
from ..errors import RankError
from ..transfer import parcel, scan, sent_generators
from ..transfer.header import Header
from ..transfer.loans.lending import Loans
from ..transfer.pickler import Pickler
from ..transfer.progress import ProgressLine
from . import supervise
from .environment import new_request
from .front_end import breakpoints, colab_secrets
from .front_end.view import View
from .notebook import Notebook
from .results import outcomes, result_names
from .results.kept_run import KeptRun
from .results.unbound import Unbound
from .runs import noting
from .runs.own_text import OwnText
from .sending import outgoing, snapshots, sweep_items
from .sending.libraries import Libraries
from .sending.own_modules import imports_in
from .settings import Settings
from .standby import early_imports
from .text import stray_options
from .text.body import Body

_serials = itertools.count(1)
_WORTH_CHECKING = 1 << 20


class CellRecord(NamedTuple):
    """What `%distributed export` needs of a cell."""

    options: _core.Options
    settings: Settings
    body: Body
    owned_by_ranks: set[str]
    """The names that earlier cells of its group had assigned."""
    replaced: set[str]
    """The names that the cell read, and that its results then replaced."""
    own_text: OwnText


class Cell:
    """A cell for fresh ranks, which are sent all that they need. Other kinds of cell change some of the steps."""

    has_run_folder = True

    def __init__(self, notebook: Notebook, options: _core.Options, body: Body) -> None:
        self._store = noting.store_for(options)
        self._notebook, self._options, self._body = notebook, options, body
        self._serial = next(_serials)
        self._is_remote = options.nodes is not None
        self._view = View(notebook.shell, folds_warnings=options.view != "plain")
        self._libraries = Libraries(notebook, options, body)
        self.notices_at_launch: list[str] = []
        self.early_imports: list[str] | None = None
        """What templates on this machine imported for the cell, if it used any."""
        self.launchers: set[str] = set()
        """The ranks' variables that hold a `Trainer` or the like, once the cell has run."""
        self._began_at, self._is_partial = time.time(), False
        self._resuming: Resuming | None = None
        self._loans = Loans(outlast_cell=False)
        self._generators = sent_generators.SentGenerators(for_sweep=bool(options.each))
        self._own_text = OwnText(notebook.tracker.cells.typed)
        self.record = CellRecord(options, Settings().then(options), body, set(), set(), self._own_text)

    def run(self) -> BaseException | None:
        """Returns the cell's error, so that no frame that holds its data is kept with the traceback."""
        shell, options = self._notebook.shell, self._options
        with (
            notices.sent_to(self._view.notice),
            outgoing.items_kept_if_refused(shell, options) as taken,
            self._loans.during_cell(),
            self._notebook.works.without_partial_results(self._body)
            if options.resume and not options.split
            else contextlib.nullcontext(),
        ):
            return self._run(outgoing.select(shell, self._body, options, self._context(), taken))

    def _run(self, selection: outgoing.Selection) -> BaseException | None:
        options = self._options
        stray_options.check(
            options,
            self._body.text,
            self._body.tree,
            (name for findings in selection.findings for name in findings.needs),
        )
        if options.pull or options.gather:
            self._check_result_names(selection)
        if options.profile:
            from .results import profiles

            profiles.check_file(options.profile)
        if options.each and not selection.items:
            notices.say(f"{options.each} is empty, so no trial ran")
            self._notebook.shell.user_ns.update((name, []) for name in options.gather)
            return None
        for notice in self.notices_at_launch:
            notices.say(notice)
        inputs = ((name, selection.values[name]) for name in selection.scans)
        self._place = noting.place_of_new_run(
            options, self._store, self._body, inputs, len(selection.items), self._own_text
        )
        self._check_room(selection)
        # A split cell's helpers get its options, but run none of its loops, so they have nothing to resume.
        if options.split or (not options.resume and options.stop_after is None):
            return self._launch(selection, self._request(selection))
        works = self._notebook.works
        other_inputs = {
            "the sweep's items": selection.items,
            "the set-up cells": [setup.body.text for setup in selection.setups],
        }
        self._resuming, work = works.plan(self._body, options, self._place, other_inputs, self._began_at)
        if work is not None:
            # Planning has put the generators back to where the work began.
            self._notebook.library_state.forget()
            self._libraries.read_state({})
        error = self._launch(selection, self._request(selection))
        if not options.background:
            works.note_end(work, self._body, options, error is not None, self._is_partial)
        return error

    def _check_room(self, selection: outgoing.Selection) -> None:
        """Warns if a save of the pulled names would not fit in the store."""
        size = sum(selection.scans[name].findings.size for name in self._options.pull if name in selection.scans)
        if size > _WORTH_CHECKING and self._store is not None and not self._is_remote:
            with contextlib.suppress(_core.Refusal):
                if size > (free := self._store.free_space()):
                    notices.say(
                        f"the pulled names take {_core.format_bytes(size)}, and will not fit in {self._store.folder}, "
                        f"which has {_core.format_bytes(free)} free; store= names another folder for saves"
                    )

    def _check_result_names(self, selection: outgoing.Selection) -> None:
        result_names.check(self._options, self._body, selection, self._names_in_ranks())

    def _launch(self, selection: outgoing.Selection, request: _core.Request) -> BaseException | None:
        session, recovery, view = self._notebook.session, self._notebook.recovery, self._view

        def bind(unbound: Unbound) -> dict[int, RankError]:
            errors = self._bind(unbound)
            self.record.replaced.update(unbound.run.bound.keys() & selection.scans.keys())
            outcomes.note_holders(
                [name for name in self._options.pull if name in went_out], selection.values, unbound.run.bound
            )
            return errors

        def hold(outcome: _core.Outcome, job: _core.Job | None) -> Unbound:
            run = KeptRun(self._place["notes"], job, self._body.label)
            return recovery.hold(Unbound(outcome, self._options, run, self._store, notes))

        notes = request.notes
        went_out = set(self._from_the_notebook(selection))
        unbound = supervise.show(
            session,
            lambda: session.start(request, view.notices, view.has_front_end and not self._body.is_call),
            view,
            hold,
        )
        of_ranks: list[Notes | None] = [json.loads(task.notes or b"null") for task in unbound.outcome.tasks]
        self.launchers = {name for of_rank in of_ranks if of_rank is not None for name in of_rank["launchers"]}
        self._is_partial = any(of_rank is not None and of_rank["is_partial"] for of_rank in of_ranks)
        self._record_end(selection, of_ranks, unbound.outcome.error is not None)
        return outcomes.take(unbound, recovery, bind, self._advice_on_failure())

    def _notes_of_job(self, selection: outgoing.Selection) -> dict[str, Any]:
        return {}

    def _advice_on_failure(self) -> str:
        return ""

    def _record_end(self, selection: outgoing.Selection, notes: list[Notes | None], has_failed: bool) -> None:
        """Updates the notebook from the notes that the ranks gave at the cell's end."""
        if notes and notes[0] is not None and notes[0]["generators"]:
            of_modules, of_values = pickle.loads(base64.b64decode(notes[0]["generators"]))
            self._move_generators_on(selection, of_modules, self._generators.find(of_values))

    def _move_generators_on(
        self, selection: outgoing.Selection, of_modules: dict[str, Any], of_values: list[tuple[Any, Any]]
    ) -> dict[str, object]:
        """Moves the notebook's generators to rank 0's states. Returns the new versions of the global ones."""
        for generator, state in of_values:
            sent_generators.set_state(generator, state)
        if of_values:
            # A module may hold one of these generators, so the tracker's last look is out of date.
            self._notebook.tracker.forget()
        return self._notebook.library_state.move_on(of_modules)

    def _context(self) -> outgoing.Context:
        setups, libraries = list(self._notebook.setups.by_name.values()), self._libraries
        return outgoing.Context(setups, latent=libraries.read_state({}), changes=libraries.module_changes())

    def _names_in_ranks(self) -> Set[str]:
        return frozenset()

    def _choose_sent(self, selection: outgoing.Selection) -> dict[str, scan.Scan]:
        """The names that go in this cell's parcel. A group leaves out what its ranks already have."""
        return selection.scans

    def _from_the_notebook(self, selection: outgoing.Selection) -> Mapping[str, scan.Scan]:
        """Every value that the ranks will have from the notebook."""
        return selection.scans

    def _bind(self, unbound: Unbound) -> dict[int, RankError]:
        return self._notebook.binder.bind(unbound)

    def _request(self, selection: outgoing.Selection) -> _core.Request:
        """The core's request for the cell: its text, the packed values and the description that the ranks read."""
        options, body = self._options, self._body
        sent = self._choose_sent(selection)
        if notice := outgoing.shadowing_notice(sent):
            notices.say(notice)
        values = {name: selection.values[name] for name in sent}
        values = dict(sorted(values.items(), key=_order_of_arrival))
        if values and selection.setups:
            early = {name: values[name] for name in values if name in selection.read_by_setups}
            values = {**early, SETUPS: None, **values}
        data = self._pack(selection, values)
        description = self._describe(selection)
        starts_ranks = not options.into and not self._notebook.session.has_group(options.group)
        request = new_request(options, self._notebook.imports.conditions(options) if starts_ranks else [])
        if starts_ranks:
            self._plan_imports(request, selection, description)
        request.set_cell(f"cell_{self._serial}.py", body.text, json.dumps(description), data)
        request.items = [self._own_text.label(options.item_name, item) for item in selection.items]
        request.notes = notes_as_text(self._place["notes"], body.text, **self._notes_of_job(selection))
        request.run_id = self._place["notes"]["id"] if self.has_run_folder else ""
        if self._is_remote:
            self._add_needs_of_nodes(request, selection, description)
        elif description["may_import"] or (description["group"] and description["group"]["changes"]["reloaded"]):
            request.snapshot = snapshots.take(options, body)
        of_values = {source for found in sent.values() for source in found.findings.sources.values()}
        for source in [*of_values, *(setup.body.source for setup in selection.setups), body.source]:
            request.add_source(os.path.basename(source.filename), source.label, source.text)
        return request

    def _plan_imports(self, request: _core.Request, selection: outgoing.Selection, description: Description) -> None:
        # The cell's own imports come after the set-ups.
        statements = [] if selection.setups else self._body.tree.body
        has_edits = any(is_edit(name) and not name.endswith(BOOKKEEPING) for name in selection.scans)
        sent = description["imports"]
        if self._body.leading_imports:
            sent = sent + early_imports.names_in_modules(sent, (selection.values[name] for name in selection.scans))
        wanted = early_imports.leading_imports(self._options, sent, statements, has_edits)
        description["first_packages"] = packages_of(wanted)
        why_cold = early_imports.why_cold(self._options, self._body.text)
        # Another machine may lack what only the notebook needs.
        request.set_imports([] if self._is_remote else self._notebook.imports.for_cell(wanted), wanted, why_cold)
        self.early_imports = None if why_cold or self._is_remote else wanted

    def _add_needs_of_nodes(
        self, request: _core.Request, selection: outgoing.Selection, description: Description
    ) -> None:
        from . import nodes

        bodies = [self._body, *(setup.body for setup in selection.setups)]
        of_functions = (source.text for found in selection.findings for source in found.sources.values())
        imported = {name: False for text in of_functions for name, _ in imports_in(text)}
        for name, is_certain in (entry for body in bodies for entry in imports_in(body.text)):
            imported[name] = imported.get(name, False) or is_certain
        reloaded = description["group"]["changes"]["reloaded"] if description["group"] else []
        possible = dict.fromkeys([*description["imports"], *reloaded], False)
        of_runtime = [package_for(self._options.init)] if self._options.init else []
        certain = dict.fromkeys([*scan.imports_of(selection.scans.values()), *of_runtime], True)
        nodes.add_installation(request, self._options)
        nodes.add_needs(request, possible | imported | certain, self._options, self._body)

    def _describe(self, selection: outgoing.Selection) -> Description:
        options, body = self._options, self._body
        sources = (source for found in selection.findings for source in found.sources.values())
        linked, spared = self._linked_names(selection), options.gather if options.each else options.pull
        return {
            "kind": "ordinary",
            "serial": self._serial,
            "label": body.label,
            "file": body.source.filename,
            "directory": os.getcwd(),
            "flags": body.flags,
            "shows_value": body.shows_value,
            "is_timed": body.is_timed,
            "assigned": list(body.usage.assigned),
            "token": os.urandom(16).hex(),
            "init": options.init,
            "push": options.push,
            "pull": options.pull,
            "expressions": options.expressions,
            "loans": self._loans.check() if options.pull else [],
            "gpus_of_pulled": self._gpus_of_pulled(selection),
            "linked": linked,
            "needed_by_pulled": [*spared, *linked, *body.usage.of_functions] if spared else [],
            "gather": options.gather,
            "item_name": options.item_name,
            "reads_item": any(
                options.item_name in names
                for names in (
                    body.usage.reads,
                    body.usage.of_functions,
                    *(findings.needs for findings in selection.findings),
                )
            ),
            "is_call": body.is_call,
            "given_variables": list(options.env),
            "notebook_names": self._notebook_names(selection) if options.pull or options.gather else [],
            "verify": options.verify,
            "profile": bool(options.profile),
            "debug": options.debug,
            "has_widgets": self._view.has_front_end and not options.background,
            "colab_secrets": colab_secrets.for_cell(self._notebook.shell, bool(options.background or options.into)),
            "debugger_requests": breakpoints.requests_for(
                self._notebook.shell, options, body, sources, self._is_remote
            ),
            "group": None,
            "run": self._place if self.has_run_folder else None,
            "resuming": self._resuming,
            "grace": options.grace,
            "autosaves": options.autosaves,
            "moves_generators": options.state and not (options.each or options.background or options.into),
            "first_packages": [],
            **self._libraries.for_description(selection),
        }

    def _gpus_of_pulled(self, selection: outgoing.Selection) -> dict[str, int]:
        if not self._options.pull:
            return {}
        return {
            name: found.findings.gpu_of_tensors
            for name, found in self._from_the_notebook(selection).items()
            if name in self._options.pull and found.findings.gpu_of_tensors is not None
        }

    def _notebook_names(self, selection: outgoing.Selection) -> list[str]:
        """The names that the notebook has itself. A result whose code reads one need not bring that global back."""
        return list(selection.values.keys() - self._notebook.binder.replaceable())

    def _linked_names(self, selection: outgoing.Selection) -> list[str]:
        """The names that share tensors with a pulled one. Left behind, an optimizer would train the old model."""
        if not self._options.pull:
            return []
        storages = {name: found.findings.storages for name, found in self._from_the_notebook(selection).items()}
        attributes = (
            re.fullmatch(r"(\w+)\.[\w.]+", self._options.expressions.get(name, "")) for name in self._options.pull
        )
        sources = [*self._options.pull, *(path[1] for path in attributes if path)]
        pulled = set().union(*(storages.get(name, ()) for name in sources))
        asked_for = {*self._options.pull, *self._options.gather}
        return [name for name in storages if name not in asked_for and name.isidentifier() and pulled & storages[name]]

    def _pack(self, selection: outgoing.Selection, values: dict[str, Any]) -> _core.MemoryFile | None:
        return self._write(selection, values, Header(), Pickler) if values else None

    def _write(
        self,
        selection: outgoing.Selection,
        values: dict[str, Any],
        header: Header,
        make_pickler: Callable[..., Pickler],
    ) -> _core.MemoryFile:
        scanned = [found.findings for name, found in selection.scans.items() if name in values]
        options = self._options
        may_come_back = options.group or (options.pull and not (options.background or options.into))
        make_pickler = functools.partial(
            make_pickler, scanned=scanned, loans=self._loans if may_come_back else None, generators=self._generators
        )
        try:
            with contextlib.closing(ProgressLine("sending", self._view.show_panel)) as progress:
                if (apart := sweep_items.pack_apart(values, selection.scans, self._generators)) is None:
                    return parcel.write(values, header, make_pickler, progress)
                return parcel.write(
                    {**values, ITEMS: None}, header._replace(items=apart[0]), make_pickler, progress, apart[1]
                )
        except _core.Refusal as error:
            data = ", ".join(
                f"`{name}`" for name, value in values.items() if name.isidentifier() and not callable(value)
            )
            raise UsageError(f"cannot send {data or 'the names'}: {error}") from None


def _order_of_arrival(item: tuple[str, Any]) -> tuple[int, bool]:
    """A sort key that puts first what later values may need as they are rebuilt.

    An import may need a module that the notebook put in `sys.modules`, and an object an edit that registered its class.
    """
    name, value = item
    return -1 if name.startswith("<sys.modules") else stage_of(value), not is_edit(name)
