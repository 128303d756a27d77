"""A cell of a group, whose ranks already hold what earlier cells sent them."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Mapping, Set
from typing import Any

from IPython.core.error import UsageError

from .. import _core, notices
from ..cell_format import Description, Notes
from ..transfer import references, scan, sent_objects
from ..transfer.garbage import collection_paused
from . import outgoing
from .cell import Cell
from .environment import Surroundings
from .group_state import GroupState

_PROCESS_GROUP_LOST = (
    "The ranks keep their variables, but the process group was lost: init= in the next cell starts a new one.\n"
)


class GroupCell(Cell):
    def __init__(self, group: GroupState, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._group = group
        self._is_remote = group.is_remote
        self.record = self.record._replace(
            settings=group.settings.then(self._options), owned_by_ranks=group.owned_by_ranks - set(self._options.push)
        )
        self._selection: outgoing.Selection
        self._sent: dict[str, scan.Scan] = {}
        self._newly_sent: list[tuple[references.Reference, sent_objects.Key]] = []
        self._announced: list[str] = []
        self._surroundings = Surroundings()

    def _context(self) -> outgoing.Context:
        group = self._group
        # Whatever the ranks hold may hold their functions, which must see the notebook's edits too.
        latent = group.read_by_their_code if group.may_hold_code & self._body.usage.reads.keys() else set()
        latent = latent | self._libraries.read_state(group.state_versions)
        setups = list(self._notebook.setups.by_name.values())
        return outgoing.Context(setups, group.setups_done, group.owned_by_ranks, latent)

    def _names_in_ranks(self) -> Set[str]:
        return self._group.rank_names | self._group.stored_by_their_code

    def _from_the_notebook(self, selection: outgoing.Selection) -> Mapping[str, scan.Scan]:
        return {**self._group.sent, **selection.scans}

    def _choose_sent(self, selection: outgoing.Selection) -> dict[str, scan.Scan]:
        group, pushed = self._group, self._options.push
        self._selection = selection
        if not (self._body.usage.reads or selection.scans or self._options.pull):
            return {}
        names = group.stale_names(selection, pushed)
        conflicts = self._conflicts(selection)
        self._refuse_splits(selection, names, conflicts)
        for name in conflicts:
            notices.say(
                f"both the ranks and the notebook have set `{name}`, and the ranks keep theirs; "
                f"for the notebook's, add push={name}"
            )
        untouched = set(self._options.pull) - selection.scans.keys() - self._body.usage.stored - set(conflicts)
        for name in group.set_since(selection.values, untouched):
            notices.say(f"the ranks keep their `{name}` from before the notebook set it, and pull= brings that back")
        for name in group.replaced_objects(names, pushed):
            notices.say(f"`{name}` has changed in the notebook, so it replaces the ranks' own copy")
        self._sent = {name: selection.scans[name] for name in names}
        self._warn_of_separate_views(selection)
        return self._sent

    def _conflicts(self, selection: outgoing.Selection) -> list[str]:
        group, usage = self._group, self._body.usage
        used = set(usage.reads).union(*(one.needs for one in selection.findings))
        if group.may_hold_code & group.assigned_somewhere & usage.reads.keys():
            used |= group.read_by_their_code - usage.assigned
        return group.set_since(selection.values, used & group.assigned_somewhere - set(self._options.push))

    def _refuse_splits(self, selection: outgoing.Selection, sending: list[str], conflicts: list[str]) -> None:
        """Such as the ranks' old model with the notebook's new optimizer."""
        group, splits = self._group, []
        for name in group.owned_by_ranks.intersection(conflicts):
            with contextlib.suppress(Exception):
                found = scan.scan(selection.values[name], compare=True)
                splits += [(name, other) for other in group.parted_from(found, selection.scans, only_new=True)]
        staying = {name: found for name, found in selection.scans.items() if name not in sending}
        for name in selection.scans.keys() & self._options.push:
            splits += [(other, name) for other in group.parted_from(selection.scans[name], staying, only_new=False)]
        if splits:
            kept, arriving = splits[0]
            pushed = ",".join(dict.fromkeys([*self._options.push, *(name for name, _ in splits)]))
            raise UsageError(
                f"`{kept}` and `{arriving}` are linked in the notebook, but the ranks would keep their own `{kept}` "
                f"and get the notebook's `{arriving}`. To send both, write push={pushed}"
            )

    def _warn_of_separate_views(self, selection: outgoing.Selection) -> None:
        """Views of a large array, and tensors made from arrays, are linked only if they go in the same cell."""
        for name, found in self._sent.items():
            fresh = [(start, end) for start, end, owner in found.findings.regions if not self._group.holds(owner)]
            for other, earlier in self._group.sent.items() if len(fresh) == 1 else ():
                start, end = fresh[0]
                overlaps = any(first < end and start < last for first, last, _ in earlier.findings.regions)
                if overlaps and other not in self._sent and self._group.is_current(other, selection.values):
                    notices.say(
                        f"`{name}` shares memory with `{other}` in the notebook, but not in the ranks; "
                        f"push={name},{other} links them"
                    )

    def _describe(self, selection: outgoing.Selection) -> Description:
        group, usage, description = self._group, self._body.usage, super()._describe(selection)
        description["left_behind"] = [
            one for one in description["left_behind"] if one[1] not in group.patches_announced
        ]
        self._announced = [text for _, text in description["left_behind"]]
        # The ranks may save what this replaces.
        if not description["notebook_names"] and any(name in group.rank_names for name in self._sent):
            description["notebook_names"] = self._notebook_names(selection)
        description["group"] = {
            "changes": group.surroundings.changes(self._surroundings, self._options),
            "process_group_lost": group.process_group_lost,
            "rebound": group.rebound_names(selection) if self._sent else [],
            "moved": list(usage.moved),
            "deleted": list(usage.deleted | (usage.assigned - usage.reads.keys())),
            "replaces_classes": any(
                name in group.sent and isinstance(selection.values[name], type) for name in self._sent
            ),
        }
        return description

    @collection_paused()
    def _pack(self, selection: outgoing.Selection, values: dict[str, Any]) -> _core.MemoryFile:
        collected: list[Any] = []
        known = self._group.known_objects(selection, list(self._sent), self._options.push)
        last = sent_objects.Collected(values.values())
        has_containers = not known.keys().isdisjoint(last.containers)
        make_pickler = functools.partial(
            sent_objects.ContainerLinkingPickler if has_containers else sent_objects.LinkingPickler,
            known,
            self._group.known_classes(selection, list(self._sent)),
            collected,
        )
        data = self._write(
            selection, {**values, sent_objects.NAME: last}, {"has_known_containers": has_containers}, make_pickler
        )
        self._newly_sent = [
            (references.to(value), (self._serial, position)) for position, value in enumerate(collected)
        ]
        return data

    def _supervise(self, request: _core.Request) -> dict[str, Any]:
        outcome = super()._supervise(request)
        if outcome["tasks"] and self._notebook.session.has_group(self._options.group):
            self._record([json.loads(one["notes"]) for one in outcome["tasks"]], outcome["error"])
        return outcome

    @collection_paused()
    def _record(self, notes: list[Notes], error: dict[str, Any] | None) -> None:
        group, selection = self._group, self._selection
        group.settings = self.record.settings
        for usage in (self._body.usage, *(one.body.usage for one in selection.setups)):
            group.read_by_their_code |= usage.of_functions
            group.stored_by_their_code |= usage.stored_by_functions
        group.record_code(self._sent)
        if all(one["loaded"] for one in notes):
            group.surroundings = self._surroundings
            group.record_arrival(selection.values, self._sent, self._newly_sent)
            group.state_versions.update((name, one.version) for name, one in self._libraries.state.items())
            group.setups_done.update(one.serial for one in selection.setups)
            group.patches_announced.update(self._announced)
        group.record_notes(notes, selection, error is not None)
        if group.process_group_lost and error is not None:
            advice = dict.fromkeys(line for one in notes for line in one["advice"])
            error["details"] += _PROCESS_GROUP_LOST + "".join(f"{line}\n" for line in advice)

    @collection_paused()
    def _bind(self, tasks: list[dict[str, Any]]) -> dict[str, Any]:
        bound = super()._bind(tasks)
        self._group.record_pulled(self._serial, bound, self._options.gather)
        return bound
