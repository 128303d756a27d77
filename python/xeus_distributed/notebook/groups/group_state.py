"""What the notebook knows of a group's ranks, so that each cell sends only what has changed."""

from __future__ import annotations

import contextlib
import gc
import json
from collections.abc import Container, Iterable, Mapping
from typing import Any

from ...changes.edits import Edit
from ...common.cell_format import GroupNotes
from ...transfer import rebuild, references, sent_objects
from ...transfer.holders import is_state
from ...transfer.loans.lending import Loans
from ...transfer.scan import Scan, scan
from ...transfer.sent_generators import SentGenerators
from ..environment import Surroundings
from ..sending.outgoing import Selection
from ..settings import Settings
from .group_copies import NotebookCopies

_ABSENT = object()


class GroupState:
    """The notebook's record of one group: the names and objects that its ranks hold, and who last changed each."""

    def __init__(self, is_remote: bool) -> None:
        self.is_remote = is_remote
        self.owned_by_ranks: set[str] = set()
        """Names that every rank has assigned itself."""
        self._assigned_somewhere: set[str] = set()
        self.may_hold_code: set[str] = set()
        """Names that some rank has, apart from numbers, tensors and the like."""
        self.read_by_their_code: set[str] = set()
        """The globals of the functions that the group's cells have defined or were sent."""
        self.stored_by_their_code: set[str] = set()
        self.imported_as: dict[str, str] = {}
        """The module behind each name that an import in the group's cells has bound."""
        self.rank_names: set[str] = set()
        self.process_group_lost = False
        self.classes: set[type] = set()
        """The sent classes, kept past a redefinition, since ranks send instances home without their class."""
        self.surroundings = Surroundings()
        self.settings = Settings()
        self.state_versions: dict[str, object] = {}
        self.setups_done: set[int] = set()
        self.copies = NotebookCopies()
        self.loans = Loans(outlast_cell=True)
        self.generators = SentGenerators()
        self.sent: dict[str, Scan] = {}
        self._on_every_rank: set[str] = set()
        self._sent_objects: dict[int, tuple[references.Reference, sent_objects.Key]] = {}
        self._living_objects = 0
        """How many of `_sent_objects` were alive at the last count."""

    def is_newer(self, name: str, value: Any) -> bool:
        """Whether the notebook has assigned or changed a name after some rank assigned it."""
        copies = self.copies
        return name in self._assigned_somewhere and (copies.is_assigned(name, value) or copies.is_changed(name, value))

    def stale_names(self, selection: Selection, pushed: list[str]) -> list[str]:
        return [
            name
            for name, found in selection.scans.items()
            if name in pushed
            or not self._matches(name, found, selection.values[name])
            or self.is_newer(name, selection.values[name])
            or self.copies.is_written(name)
        ]

    def merges(self, selection: Selection, names: list[str], stale: list[str]) -> dict[str, tuple[list[Edit], Scan]]:
        """The edits and scans of the names that only changed inside, and of others that share objects with `stale`."""
        values, scans = selection.values, {name: selection.scans[name] for name in names}
        outgoing = {address for name in stale for address in selection.scans[name].objects}
        if outgoing:
            for name, earlier in self.sent.items():
                is_related = name not in selection.scans and name in values and not outgoing.isdisjoint(earlier.objects)
                if is_related and self.copies.is_changed(name, values[name]):
                    scans[name] = scan(values[name], compare=True)
        kept = (name for name in scans if name in self._on_every_rank)
        inside = {name: values[name] for name in kept if not self.is_assigned_anew(name, values[name])}
        return {name: (edits, scans[name]) for name, edits in self.copies.edits_to(inside).items()}

    def is_assigned_anew(self, name: str, value: Any) -> bool:
        is_reassigned = name in self._assigned_somewhere and self.copies.is_assigned(name, value)
        return is_reassigned or self.copies.is_rebound(name, value)

    def replaced_objects(self, selection: Selection, sending: list[str], pushed: list[str]) -> list[str]:
        """The names that the notebook did not assign, and whose objects in the ranks are about to be replaced."""
        sent_before = (name for name in sending if name not in pushed and name in self.sent and name.isidentifier())
        return [
            name
            for name in sent_before
            if self.sent[name].objects and not self.is_assigned_anew(name, selection.values[name])
        ]

    def rebound_names(self, selection: Selection) -> list[str]:
        """The names that the notebook has given another object since the ranks got or assigned them."""
        values = selection.values
        return [name for name in self.rank_names if name in values and self.copies.is_rebound(name, values[name])]

    def key_of(self, value: Any) -> sent_objects.Key | None:
        return self._sent_objects[id(value)][1] if self.holds(value) else None

    def holds(self, value: Any) -> bool:
        return self._is_in_ranks(id(value))

    def is_current(self, name: str, values: Mapping[str, Any]) -> bool:
        return name in values and not self.copies.is_rebound(name, values[name])

    def known_classes(self, selection: Selection, sending: list[str]) -> set[type]:
        unchanged = (selection.values[name] for name in selection.scans if name not in sending)
        return {value for value in unchanged if isinstance(value, type) and value in self.classes}

    def _is_in_ranks(self, address: int) -> bool:
        return address in self._sent_objects and self._sent_objects[address][0]() is not None

    def _matches(self, name: str, found: Scan, value: Any) -> bool:
        """Whether the value is as sent. A new object is not, even if equal: the ranks may have changed the old one."""
        is_equal = name in self.sent and self.sent[name].digest == found.digest
        return is_equal and not (found.objects and self.copies.is_rebound(name, value))

    def known_objects(
        self, selection: Selection, sending: list[str], merged: Mapping[str, Scan], pushed: list[str]
    ) -> dict[int, sent_objects.Key]:
        """The objects about to be sent that the ranks already hold, as part of a name that they keep."""
        outgoing = {
            key for found in (*map(selection.scans.__getitem__, sending), *merged.values()) for key in found.objects
        }
        outgoing -= {key for name in pushed if name in selection.scans for key in selection.scans[name].objects}
        outgoing = set(filter(self._is_in_ranks, outgoing))
        known: dict[int, sent_objects.Key] = {}
        for name, earlier in self.sent.items():
            shared = outgoing & earlier.objects.keys()
            if shared and name not in sending and name in selection.values:
                # A value that can no longer be pickled has changed.
                with contextlib.suppress(Exception):
                    value = selection.values[name]
                    current = merged.get(name) or selection.scans.get(name) or scan(value, compare=True)
                    if name in merged or (self._matches(name, current, value) and not self.copies.is_written(name)):
                        # An object of the earlier scan may have died since, and left its id to an unrelated one.
                        known.update((key, self._sent_objects[key][1]) for key in shared & current.objects.keys())
        return known

    def record_arrival(
        self,
        values: Mapping[str, Any],
        sent: dict[str, Scan],
        merged: dict[str, tuple[list[Edit], Scan]],
        known: Iterable[int],
        newly_sent: Iterable[tuple[references.Reference, sent_objects.Key]],
    ) -> None:
        self._sent_objects.update((id(reference()), (reference, key)) for reference, key in newly_sent)
        for name, (edits, found) in merged.items():
            self.copies.note_merged(name, values[name], edits, found, known)
            self._note_sent(name, found)
        if sent:
            self.copies.note({name: values[name] for name in sent}, sent, known)
        for name, found in sent.items():
            self._note_sent(name, found)

    def unchanged_holders(self, generators: list[Any], values: Mapping[str, Any]) -> list[str]:
        """The names that hold any of these generators, and that the notebook has not touched since they went."""
        addresses = set(map(id, generators))
        return [
            name
            for name, found in self.sent.items()
            if name in values and not addresses.isdisjoint(found.objects)
            if not (self.copies.is_assigned(name, values[name]) or self.copies.is_changed(name, values[name]))
        ]

    def record_moved(self, names: list[str], values: Mapping[str, Any]) -> None:
        """Notes that the generators inside these names have just followed the ranks', which is no change to send."""
        scans = {name: scan(values[name], compare=True) for name in names}
        of_others = (address for name, found in self.sent.items() if name not in scans for address in found.objects)
        self.copies.note({name: values[name] for name in names}, scans, of_others if names else ())
        for name, found in scans.items():
            self._note_sent(name, found)

    def record_code(self, sent: dict[str, Scan]) -> None:
        for found in sent.values():
            self.read_by_their_code.update(found.findings.needs)
            self.stored_by_their_code |= found.findings.stores
            self.classes.update(found.findings.classes)

    def record_notes(self, notes: list[GroupNotes], selection: Selection, failed: bool) -> None:
        lost = {tuple(key) for of_rank in notes for key in of_rank["lost_objects"]}
        # Dead entries do no harm, and looking for them takes time.
        if lost or len(self._sent_objects) > 2 * self._living_objects:
            self._sent_objects = {
                address: entry
                for address, entry in self._sent_objects.items()
                if entry[0]() is not None and entry[1] not in lost
            }
            self._living_objects = len(self._sent_objects)
        self.owned_by_ranks = set.intersection(*(set(of_rank["assigned"]) for of_rank in notes))
        self._assigned_somewhere = {name for of_rank in notes for name in of_rank["assigned"]}
        self.may_hold_code = {name for of_rank in notes for name in set(of_rank["names"]) - set(of_rank["plain"])}
        self.rank_names = {name for of_rank in notes for name in of_rank["names"]}
        for name in {name for of_rank in notes for name in of_rank["assigned_now"]}:
            self.copies.note_assigned_by_ranks(name, selection.values.get(name, _ABSENT))
        # A name that a rank has deleted is sent again when a cell next needs it.
        everywhere = self._on_every_rank = set.intersection(*(set(of_rank["names"]) for of_rank in notes))
        self.sent = {name: found for name, found in self.sent.items() if name in everywhere}
        progress = [of_rank["collectives"] for of_rank in notes]
        known = [calls for calls in progress if calls is not None]
        self.process_group_lost = None in progress or (failed and not _are_in_step(known))
        if all(of_rank["classes"] is not None for of_rank in notes):
            living = {token for of_rank in notes for token in of_rank["classes"] or ()}
            self.classes = {cls for cls in self.classes if rebuild.tokens[cls] in living}
            gc.collect()

    def record_pulled(self, serial: int, values: dict[str, Any], gathered: list[str]) -> None:
        scans = {}
        for name, value in values.items():
            found = None
            # A result that cannot be pickled again is bound all the same, and just does not count as sent.
            with contextlib.suppress(Exception):
                found = scans[name] = scan(value, compare=True)
            # After a cell with ranks=, the other ranks may still lack the name.
            if found is not None and name in self._on_every_rank:
                self._note_sent(name, found)
            if name not in gathered:
                # If the result cannot be pickled, its objects cannot be listed, and later cells do not link to them.
                with contextlib.suppress(Exception):
                    if found is None or not found.is_only_data:
                        found = scan(value, list_objects=True, to_notebook=True)
                    keys = list(sent_objects.keys_of_pulled(serial, name, found.objects.values()))
                    self.generators.add_pulled(keys)
                    self._sent_objects.update((id(reference()), (reference, key)) for reference, key in keys)
        self.copies.note(values, scans)

    def _note_sent(self, name: str, found: Scan) -> None:
        # The regions' owners would keep the value's memory alive.
        found.findings.regions = [(start, end, None) for start, end, _ in found.findings.regions]
        self.sent[name] = found


class RanksOwn(Container[str]):
    """The names that every rank has assigned, and the notebook has not touched since. Each is checked on demand."""

    def __init__(self, group: GroupState, namespace: Mapping[str, Any]) -> None:
        self._group, self._namespace = group, namespace
        self._answers: dict[Any, bool] = {}

    def __contains__(self, name: Any) -> bool:
        if name in self._group.owned_by_ranks and name not in self._answers:
            self._answers[name] = not self._group.is_newer(name, self._namespace.get(name, _ABSENT))
        return self._answers.get(name, False)


def parted_from(found: Scan, others: Mapping[str, Scan]) -> list[str]:
    """The `others` that share state with this value."""
    shared = {address for address, reference in found.objects.items() if is_state(reference(), True)}
    return [name for name, other in others.items() if not shared.isdisjoint(other.objects)]


def _are_in_step(progress: list[dict[str, int]]) -> bool:
    """Whether all the members of each process group have that group, and have begun as many collectives in it."""
    for group in {group for calls in progress for group in calls}:
        members = json.loads(group.partition(" ")[2])
        if len({progress[rank].get(group) for rank in members if rank < len(progress)}) > 1:
            return False
    return True
