"""A cell of a group, whose ranks already hold what earlier cells sent them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Set
from typing import Any

from IPython.core.error import UsageError

from ... import _core
from ...changes.edits import Edit
from ...common import notices
from ...common.cell_format import MERGES, Description, GroupNotes, Notes
from ...errors import RankError
from ...transfer import references, scan, sent_objects
from ...transfer.garbage import without_collection
from ...transfer.header import Header
from ..cell import Cell
from ..environment import Surroundings
from ..results.unbound import Unbound
from ..sending import outgoing
from .group_state import GroupState, RanksOwn, parted_from

_PROCESS_GROUP_LOST = (
    "The ranks keep their variables, but the process group was lost: init= in the next cell starts a new one.\n"
)


class GroupCell(Cell):
    """A cell with `group=`. It sends only what the ranks lack, and records in the `GroupState` what they then have."""

    def __init__(self, group: GroupState, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._group = group
        self._is_remote, self._loans, self._generators = group.is_remote, group.loans, group.generators
        self.record = self.record._replace(
            settings=group.settings.then(self._options), owned_by_ranks=group.owned_by_ranks - set(self._options.push)
        )
        self._sent: dict[str, scan.Scan] = {}
        self._merged: dict[str, tuple[list[Edit], scan.Scan]] = {}
        self._known: dict[int, sent_objects.Key] = {}
        self._newer: list[str] = []
        self._newly_sent: list[tuple[references.Reference, sent_objects.Key]] = []
        self._surroundings = Surroundings()
        self._advice = ""

    def _context(self) -> outgoing.Context:
        group, libraries = self._group, self._libraries
        # Whatever the ranks hold may hold their functions, which must see the notebook's edits too.
        latent = group.read_by_their_code if group.may_hold_code & self._body.usage.reads.keys() else set()
        latent = latent | libraries.read_state(group.state_versions) | (group.rank_names & {*self._options.pull})
        setups, theirs = list(self._notebook.setups.by_name.values()), RanksOwn(group, self._notebook.shell.user_ns)
        used = {group.imported_as[name] for name in group.imported_as.keys() & {*latent, *self._body.usage.reads}}
        changes = libraries.module_changes(group.rank_names, used)
        return outgoing.Context(setups, group.setups_done, theirs, latent, changes)

    def _names_in_ranks(self) -> Set[str]:
        return self._group.rank_names | self._group.stored_by_their_code

    def _from_the_notebook(self, selection: outgoing.Selection) -> Mapping[str, scan.Scan]:
        return {**self._group.sent, **selection.scans}

    def _choose_sent(self, selection: outgoing.Selection) -> dict[str, scan.Scan]:
        group, pushed = self._group, self._options.push
        if not selection.scans:
            return {}
        stale = group.stale_names(selection, pushed)
        self._merged = group.merges(selection, [name for name in stale if name not in pushed], stale)
        names = [name for name in stale if name not in self._merged]
        self._refuse_splits(selection, names)
        self._newer = [name for name in names if group.is_newer(name, selection.values[name])]
        for name in group.replaced_objects(selection, names, pushed):
            notices.say(f"`{name}` has changed in the notebook, so it replaces the ranks' own copy")
        self._sent = {name: selection.scans[name] for name in names}
        self._warn_of_separate_views(selection)
        return self._sent

    def _refuse_splits(self, selection: outgoing.Selection, sending: list[str]) -> None:
        """Refuses a push that would part linked values, such as a pushed model and the ranks' old optimizer."""
        staying = {name: found for name, found in selection.scans.items() if name not in sending}
        for name in selection.scans.keys() & self._options.push:
            if kept := parted_from(selection.scans[name], staying):
                raise UsageError(
                    f"`{kept[0]}` and `{name}` are linked in the notebook, but the ranks would keep their own "
                    f"`{kept[0]}` and get the notebook's `{name}`. To send both, write "
                    f"push={','.join([*self._options.push, *kept])}"
                )

    def _warn_of_separate_views(self, selection: outgoing.Selection) -> None:
        """Views of a large array, and tensors made from arrays, are linked only if they go in the same cell."""
        for name, found in self._sent.items():
            fresh = [(start, end) for start, end, owner in found.findings.regions if not self._group.holds(owner)]
            if len(fresh) != 1:
                continue
            start, end = fresh[0]
            for other, earlier in self._group.sent.items():
                overlaps = any(first < end and start < last for first, last, _ in earlier.findings.regions)
                if overlaps and other not in self._sent and self._group.is_current(other, selection.values):
                    notices.say(
                        f"`{name}` shares memory with `{other}` in the notebook, but not in the ranks; "
                        f"push={name},{other} links them"
                    )

    def _describe(self, selection: outgoing.Selection) -> Description:
        group, usage, description = self._group, self._body.usage, super()._describe(selection)
        # The ranks may save the values that this cell replaces, and such a save needs the notebook's names too.
        if not description["notebook_names"] and any(name in group.rank_names for name in self._sent):
            description["notebook_names"] = self._notebook_names(selection)
        description["group"] = {
            "changes": group.surroundings.changes(self._surroundings, self._options),
            "process_group_lost": group.process_group_lost,
            "rebound": group.rebound_names(selection) if self._sent else [],
            "newer": self._newer,
            "moved": list(usage.moved),
            "deleted": list(usage.deleted | (usage.assigned - usage.reads.keys())),
            "replaces_classes": any(
                name in group.sent and isinstance(selection.values[name], type) for name in self._sent
            ),
        }
        return description

    @without_collection
    def _pack(self, selection: outgoing.Selection, values: dict[str, Any]) -> _core.MemoryFile | None:
        group, collected = self._group, list[Any]()
        merges = [
            (name, type(selection.values[name]).__name__, group.key_of(selection.values[name]), edits)
            for name, (edits, _) in self._merged.items()
            if edits
        ]
        if not (values or merges):
            return None
        merged = {name: found for name, (_, found) in self._merged.items()}
        known = self._known = group.known_objects(selection, list(self._sent), merged, self._options.push)
        values = {**values, MERGES: merges} if merges else values
        last = sent_objects.Collected([*values.values(), *(edit.value for *_, edits in merges for edit in edits)])
        has_containers = not known.keys().isdisjoint(last.containers)
        make_pickler = functools.partial(
            sent_objects.ContainerLinkingPickler if has_containers else sent_objects.LinkingPickler,
            known,
            self._group.known_classes(selection, list(self._sent)),
            collected,
        )
        data = self._write(
            selection, {**values, sent_objects.NAME: last}, Header(has_known_containers=has_containers), make_pickler
        )
        self._newly_sent = [
            (references.to(value), (self._serial, position)) for position, value in enumerate(collected)
        ]
        return data

    @without_collection
    def _record_end(self, selection: outgoing.Selection, notes: list[Notes | None], has_failed: bool) -> None:
        of_group = [of_rank["group"] for of_rank in notes if of_rank is not None and of_rank["group"] is not None]
        if of_group and self._notebook.session.has_group(self._options.group):
            self._record_group(selection, of_group, has_failed)
        super()._record_end(selection, notes, has_failed)

    def _move_generators_on(
        self, selection: outgoing.Selection, of_modules: dict[str, Any], of_values: list[tuple[Any, Any]]
    ) -> dict[str, object]:
        holders = self._group.unchanged_holders([generator for generator, _ in of_values], selection.values)
        versions = super()._move_generators_on(selection, of_modules, of_values)
        self._group.state_versions.update(versions)
        self._group.record_moved(holders, selection.values)
        return versions

    def _record_group(self, selection: outgoing.Selection, notes: list[GroupNotes], has_failed: bool) -> None:
        group = self._group
        group.settings = self.record.settings
        for usage in (self._body.usage, *(setup.body.usage for setup in selection.setups)):
            group.imported_as |= usage.imported_as
            group.read_by_their_code |= usage.of_functions
            group.stored_by_their_code |= usage.stored_by_functions
        group.record_code({**self._sent, **{name: found for name, (_, found) in self._merged.items()}})
        if all(of_rank["loaded"] for of_rank in notes):
            group.surroundings = self._surroundings
            group.record_arrival(selection.values, self._sent, self._merged, self._known, self._newly_sent)
            group.state_versions.update(
                (name, packed.version) for name, packed in self._libraries.state.items() if packed.data
            )
            group.setups_done.update(setup.serial for setup in selection.setups)
        group.record_notes(notes, selection, has_failed)
        if group.process_group_lost and has_failed:
            advice = dict.fromkeys(line for of_rank in notes for line in of_rank["advice"])
            self._advice = _PROCESS_GROUP_LOST + "".join(f"{line}\n" for line in advice)

    def _advice_on_failure(self) -> str:
        return self._advice

    @without_collection
    def _bind(self, unbound: Unbound) -> dict[int, RankError]:
        errors = super()._bind(unbound)
        self._group.record_pulled(self._serial, unbound.run.bound, self._options.gather)
        return errors
