"""One `%%distributed` cell, from its checked text to its results or its error."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
import weakref
from typing import Any

from IPython.core.error import UsageError

from .. import _core
from ..errors import RankError, render
from ..transfer import anchors, parcel, survey
from ..transfer.pickler import Pickler
from ..transfer.progress import ProgressLine
from . import outgoing, results, standby, supervise
from .body import Body
from .environment import environment
from .ledger import Ledger
from .view import View

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_serials = itertools.count(1)


class Cell:
    def __init__(
        self,
        shell: Any,
        session: _core.Session,
        options: _core.Options,
        body: Body,
        ledger: Ledger | None,
        binder: results.Binder,
    ) -> None:
        self._shell, self._session, self._options, self._body, self._ledger = shell, session, options, body, ledger
        self._binder = binder
        self._serial = next(_serials)
        self._view = View(shell)
        self._sent: dict[str, survey.Survey] = {}
        self._anchored: list[tuple[weakref.ref[Any], anchors.Key]] = []
        self.replaced: set[str] = set()
        """The names that the cell read, and that its results then replaced."""

    def run(self) -> BaseException | None:
        """Returns the cell's error, so that no frame that holds its data is kept with the traceback."""
        options = self._options
        owned = self._ledger.owned_by_ranks if self._ledger else set()
        # What the ranks own may hold their functions, which must see the notebook's edits too.
        latent = self._ledger.read_by_their_code if self._ledger and owned & self._body.usage.reads.keys() else set()
        selection = outgoing.select(self._shell, self._body, options, owned, latent)
        if options.each and not selection.item_labels:
            self._view.notice(f"{options.each} is empty, so no trial ran")
            self._binder.bind(options, [], self._view.notice)
            return None
        outcome = supervise.run(self._session, self._request(selection), self._view)
        error, members = outcome["error"], outcome["members"]
        if self._ledger is not None and self._session.has_group(options.group):
            self._ledger.record(
                [json.loads(one["notes"]) for one in members], self._sent, self._anchored, error is not None
            )
            if self._ledger.process_group_lost and error is not None:
                error["details"] += (
                    "The ranks keep their variables, but the process group was lost: init= in the next cell "
                    "starts a new one. Wrap models in DDP again.\n"
                )
        if error is None or (options.each and members):
            bound = self._binder.bind(options, members, self._view.notice)
            self.replaced = bound.keys() & selection.surveys.keys()
            if self._ledger is not None:
                self._ledger.record_pulled(self._serial, bound, options.pull)
            error = error or next((one["error"] for one in members if one["error"]), None)
        if outcome["interrupted"]:
            interrupt = KeyboardInterrupt(error["headline"])
            vars(interrupt)["_render_traceback_"] = lambda: render(
                "KeyboardInterrupt", error["headline"], error["details"]
            )
            return interrupt
        return None if error is None else RankError(**error)

    def _request(self, selection: outgoing.Selection) -> _core.Request:
        options, body, ledger = self._options, self._body, self._ledger
        names = ledger.stale_names(selection, options.push) if ledger else list(selection.surveys)
        self._sent = {name: selection.surveys[name] for name in names}
        if ledger is not None:
            ledger.read_by_their_code |= body.usage.of_functions
            for name in ledger.replaced_objects(names, options.push):
                self._view.notice(f"`{name}` has changed in the notebook, so it replaces the ranks' own copy")
        if notice := outgoing.shadowing_notice(self._sent):
            self._view.notice(notice)
        imports = survey.imports_of(selection.surveys.values(), body.usage.attributes)
        payload = self._pack(selection, self._header(selection, imports))

        # -P keeps the script's folder off sys.path, and -u unbuffers C's streams too.
        path = json.dumps([os.fspath(entry) for entry in sys.path])
        command = [sys.executable, "-P", "-u", os.path.join(_PACKAGE, "rank", "boot.py"), path, *options.args]
        request = _core.Request(options, [os.fsencode(word) for word in command], environment())
        module = f"cell_{self._serial}.py"
        request.set_cell(
            module, body.text, json.dumps({"serial": self._serial, "in_group": ledger is not None}), payload
        )
        request.items = selection.item_labels
        if ledger is None and options.standby and options.nodes is None:
            request.set_standby(standby.leading_imports(options.init, imports, body.tree), standby.fingerprint())

        sources = ledger.sources if ledger else {}
        for found in self._sent.values():
            sources.update(
                {os.path.basename(one.filename): (one.label, one.text) for one in found.findings.sources.values()}
            )
            if ledger is not None:
                ledger.classes.update(found.findings.classes)
        sources[module] = body.label, body.text
        for file, (label, text) in sources.items():
            request.add_source(file, label, text)
        return request

    def _header(self, selection: outgoing.Selection, imports: list[str]) -> dict[str, Any]:
        options, body, ledger = self._options, self._body, self._ledger
        return {
            "label": body.label,
            "flags": body.flags,
            "shows_value": body.shows_value,
            "assigned": body.usage.assigned,
            "token": os.urandom(16).hex(),
            "init": options.init,
            "imports": imports,
            "push": options.push,
            "pull": options.pull,
            "pull_from": min(options.ranks or [0]),
            "gather": options.gather,
            "item_name": options.item_name,
            "notebook_names": list(selection.values.keys() - self._binder.replaceable())
            if options.pull or options.gather
            else [],
            "changes": ledger.changes(options) if ledger else {},
            "process_group_lost": ledger is not None and ledger.process_group_lost,
        }

    def _pack(self, selection: outgoing.Selection, header: dict[str, Any]) -> _core.MemoryFile:
        values = {name: selection.values[name] for name in self._sent}
        collected: list[Any] = []
        make_pickler: Any = Pickler
        if self._ledger is not None and values:
            known = self._ledger.known_objects(selection, list(values), self._options.push)
            classes = self._ledger.known_classes(selection, list(values))
            values[anchors.NAME] = anchors.Collected()
            make_pickler = lambda *arguments: anchors.AnchoringPickler(*arguments).anchor_to(known, classes, collected)  # noqa: E731
        try:
            with contextlib.closing(ProgressLine("sending", self._view.show_panel)) as progress:
                payload = parcel.write(values, header, make_pickler, progress)
        except _core.Refusal as error:
            data = ", ".join(
                f"`{name}`" for name, value in values.items() if name.isidentifier() and not callable(value)
            )
            raise UsageError(f"cannot send {data or 'the names'}: {error}") from None
        self._anchored = [(weakref.ref(value), (self._serial, position)) for position, value in enumerate(collected)]
        return payload
