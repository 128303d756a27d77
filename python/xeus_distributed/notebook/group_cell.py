"""A cell of a group, whose ranks already hold what earlier cells sent them."""

from __future__ import annotations

import functools
import json
import weakref
from typing import Any

from .. import _core
from ..transfer import anchors, survey
from . import outgoing
from .cell import Cell
from .ledger import Ledger

_PROCESS_GROUP_LOST = (
    "The ranks keep their variables, but the process group was lost: init= in the next cell starts a new one. "
    "Wrap models in DDP again.\n"
)


class GroupCell(Cell):
    def __init__(self, ledger: Ledger, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ledger = ledger
        self.record = self.record._replace(
            settings=ledger.settings.then(self._options), owned_by_ranks=ledger.owned_by_ranks - set(self._options.push)
        )
        self._sent: dict[str, survey.Survey] = {}
        self._anchored: list[tuple[weakref.ref[Any], anchors.Key]] = []

    def _select(self, taken: list[Any]) -> outgoing.Selection:
        ledger = self._ledger
        # What the ranks have made may hold functions, which must see the notebook's edits too.
        latent = ledger.read_by_their_code if ledger.may_hold_code & self._body.usage.reads.keys() else set()
        return outgoing.select(self._shell, self._body, self._options, ledger.owned_by_ranks, latent)

    def _choose_sent(self, selection: outgoing.Selection) -> dict[str, survey.Survey]:
        ledger, pushed = self._ledger, self._options.push
        names = ledger.stale_names(selection, pushed)
        for name in ledger.replaced_objects(selection, names, pushed):
            self._view.notice(f"`{name}` has changed in the notebook, so it replaces the ranks' own copy")
        self._sent = {name: selection.surveys[name] for name in names}
        return self._sent

    def _header(self, selection: outgoing.Selection, imports: list[str]) -> dict[str, Any]:
        group = {
            "changes": self._ledger.surroundings.changes(self._options),
            "process_group_lost": self._ledger.process_group_lost,
            "rebound": self._ledger.rebound_names(selection) if self._sent else [],
        }
        return {**super()._header(selection, imports), "group": group}

    def _pack(self, selection: outgoing.Selection, values: dict[str, Any]) -> _core.MemoryFile:
        collected: list[Any] = []
        make_pickler = functools.partial(
            anchors.AnchoringPickler,
            self._ledger.known_objects(selection, list(values), self._options.push),
            self._ledger.known_classes(selection, list(values)),
            collected,
        )
        payload = self._write(selection, {**values, anchors.NAME: anchors.Collected()}, make_pickler)
        self._anchored = [(weakref.ref(value), (self._serial, position)) for position, value in enumerate(collected)]
        return payload

    def _supervise(self, request: _core.Request) -> dict[str, Any]:
        outcome = super()._supervise(request)
        if self._session.has_group(self._options.group):
            ledger, error = self._ledger, outcome["error"]
            ledger.settings = self.record.settings
            ledger.read_by_their_code |= self._body.usage.of_functions
            notes = [json.loads(one["notes"]) for one in outcome["members"]]
            ledger.record(notes, self._sent, self._anchored, error is not None)
            if ledger.process_group_lost and error is not None:
                error["details"] += _PROCESS_GROUP_LOST
        return outcome

    def _bind(self, members: list[dict[str, Any]]) -> dict[str, Any]:
        bound = super()._bind(members)
        self._ledger.record_pulled(self._serial, bound, self._options.pull)
        return bound
