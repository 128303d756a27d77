"""One `%%distributed` cell, from its checked text to its results or its error."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from .. import _core, notices
from ..errors import RankError, render
from ..installed import PACKAGE_FOLDER
from ..transfer import parcel, survey
from ..transfer.pickler import Pickler
from ..transfer.progress import ProgressLine
from . import outgoing, results, standby, supervise
from .body import Body
from .environment import environment
from .settings import Settings
from .view import View

_BOOT_SCRIPT = os.path.join(PACKAGE_FOLDER, "rank", "boot.py")
_serials = itertools.count(1)


class Record(NamedTuple):
    """What `%distributed export` needs of a cell."""

    options: _core.Options
    settings: Settings
    body: Body
    owned_by_ranks: set[str]
    """The names that earlier cells of its group had assigned."""
    replaced: set[str]
    """The names that the cell read, and that its results then replaced."""


class Cell:
    """For fresh ranks, which are sent all that they need. `GroupCell` changes the steps that remember."""

    def __init__(
        self, shell: Any, session: _core.Session, options: _core.Options, body: Body, binder: results.Binder
    ) -> None:
        self._shell, self._session, self._options, self._body, self._binder = shell, session, options, body, binder
        self._serial = next(_serials)
        self._view = View(shell)
        self.record = Record(options, Settings().then(options), body, set(), set())

    def run(self) -> BaseException | None:
        """Returns the cell's error, so that no frame that holds its data is kept with the traceback."""
        with notices.sent_to(self._view.notice), outgoing.items_kept_if_refused(self._shell, self._options) as taken:
            return self._run(self._select(taken))

    def _run(self, selection: outgoing.Selection) -> BaseException | None:
        options = self._options
        if options.each and not selection.item_labels:
            self._view.notice(f"{options.each} is empty, so no trial ran")
            self._bind([])
            return None
        outcome = self._supervise(self._request(selection))
        error, members = outcome["error"], outcome["members"]
        if error is None or (options.each and members):
            self.record.replaced.update(self._bind(members).keys() & selection.surveys.keys())
            error = error or next((one["error"] for one in members if one["error"]), None)
        if outcome["interrupted"]:
            interrupt = KeyboardInterrupt(error["headline"])
            vars(interrupt)["_render_traceback_"] = lambda: render(
                "KeyboardInterrupt", error["headline"], error["details"]
            )
            return interrupt
        return None if error is None else RankError(**error)

    def _select(self, taken: list[Any]) -> outgoing.Selection:
        return outgoing.select(self._shell, self._body, self._options, taken=taken)

    def _choose_sent(self, selection: outgoing.Selection) -> dict[str, survey.Survey]:
        return selection.surveys

    def _supervise(self, request: _core.Request) -> dict[str, Any]:
        return supervise.run(self._session, request, self._view)

    def _bind(self, members: list[dict[str, Any]]) -> dict[str, Any]:
        return self._binder.bind(self._options, members, self._view.notice)

    def _request(self, selection: outgoing.Selection) -> _core.Request:
        options, body = self._options, self._body
        sent = self._choose_sent(selection)
        if notice := outgoing.shadowing_notice(sent):
            self._view.notice(notice)
        payload = self._pack(selection, {name: selection.values[name] for name in sent}) if sent else None
        imports = survey.imports_of(selection.surveys.values(), body.usage.attributes)

        # -P keeps the script's folder off sys.path, and -u unbuffers C's streams too.
        path = json.dumps([os.fspath(entry) for entry in sys.path])
        command = [sys.executable, "-P", "-u", _BOOT_SCRIPT, path, *options.args]
        request = _core.Request(options, [os.fsencode(word) for word in command], environment())
        module = f"cell_{self._serial}.py"
        request.set_cell(module, body.text, json.dumps(self._header(selection, imports)), payload)
        request.items = selection.item_labels
        if options.standby and not options.group and options.nodes is None:
            request.set_standby(standby.leading_imports(options.init, imports, body.tree), standby.fingerprint())
        request.add_source(module, body.label, body.text)
        for source in {one for found in sent.values() for one in found.findings.sources.values()}:
            request.add_source(os.path.basename(source.filename), source.label, source.text)
        return request

    def _header(self, selection: outgoing.Selection, imports: list[str]) -> dict[str, Any]:
        """All that a rank is told about the cell, besides its text and its data."""
        options, body = self._options, self._body
        has_results = options.pull or options.gather
        return {
            "serial": self._serial,
            "label": body.label,
            "flags": body.flags,
            "shows_value": body.shows_value,
            "assigned": list(body.usage.assigned),
            "token": os.urandom(16).hex(),
            "init": options.init,
            "imports": imports,
            "push": options.push,
            "pull": options.pull,
            "pull_from": min(options.ranks or [0]),
            "gather": options.gather,
            "item_name": options.item_name,
            "notebook_names": list(selection.values.keys() - self._binder.replaceable()) if has_results else [],
        }

    def _pack(self, selection: outgoing.Selection, values: dict[str, Any]) -> _core.MemoryFile:
        return self._write(selection, values, Pickler)

    def _write(
        self, selection: outgoing.Selection, values: dict[str, Any], make_pickler: Callable[..., Pickler]
    ) -> _core.MemoryFile:
        surveyed = [found.findings for name, found in selection.surveys.items() if name in values]
        try:
            with contextlib.closing(ProgressLine("sending", self._view.show_panel)) as progress:
                return parcel.write(values, {}, functools.partial(make_pickler, surveyed=surveyed), progress)
        except _core.Refusal as error:
            data = ", ".join(
                f"`{name}`" for name, value in values.items() if name.isidentifier() and not callable(value)
            )
            raise UsageError(f"cannot send {data or 'the names'}: {error}") from None
