"""What the notebook knows of a group's ranks, so that each cell sends only what has changed."""

from __future__ import annotations

import contextlib
import gc
import json
from collections.abc import Iterable, Mapping, Set
from typing import Any

from ..cell_format import Notes
from ..transfer import rebuild, references, sent_objects
from ..transfer.holders import is_state
from ..transfer.scan import Scan, scan
from .environment import Surroundings
from .outgoing import Selection
from .settings import Settings

_ABSENT = object()


class GroupState:
    def __init__(self, is_remote: bool) -> None:
        self.is_remote = is_remote
        self.owned_by_ranks: set[str] = set()
        """Names that every rank has assigned itself."""
        self.assigned_somewhere: set[str] = set()
        self.may_hold_code: set[str] = set()
        """Names that some rank has, apart from numbers, tensors and the like."""
        self.read_by_their_code: set[str] = set()
        """The globals of the functions that the group's cells have defined or were sent."""
        self.stored_by_their_code: set[str] = set()
        self.rank_names: set[str] = set()
        self.process_group_lost = False
        self.classes: set[type] = set()
        """Ranks send instances home without their class, so it must live on even if the notebook redefines it."""
        self.surroundings = Surroundings()
        self.settings = Settings()
        self.state_versions: dict[str, object] = {}
        self.setups_done: set[int] = set()
        self.patches_announced: set[str] = set()
        self.sent: dict[str, Scan] = {}
        self._on_every_rank: set[str] = set()
        self._sent_objects: dict[int, tuple[references.Reference, sent_objects.Key]] = {}
        self._living_objects = 0
        """How many of those there were at the last count."""
        self._bindings: dict[str, references.Reference] = {}
        """The notebook's object under each name, when the ranks last got, gave or assigned that name."""
        self._digests_when_assigned: dict[str, int] = {}
        self._assigned_since: set[str] = set()

    def after_plain_cell(self, assigned: Set[str]) -> None:
        """Identity does not show `step = 0` being run again."""
        self._assigned_since |= assigned & self.assigned_somewhere

    def stale_names(self, selection: Selection, pushed: list[str]) -> list[str]:
        return [
            name
            for name, found in selection.scans.items()
            if name in pushed or not self._matches(name, found, selection.values[name])
        ]

    def replaced_objects(self, sending: list[str], pushed: list[str]) -> list[str]:
        """The names whose objects, such as a model that the ranks have trained, are about to be replaced unasked."""
        return [name for name in sending if name not in pushed and name in self.sent and self.sent[name].objects]

    def rebound_names(self, selection: Selection) -> list[str]:
        """The names that the notebook has given another object since it sent them."""
        return [
            name for name in self.sent if name in selection.values and self._is_rebound(name, selection.values[name])
        ]

    def set_since(self, values: Mapping[str, Any], names: Set[str]) -> list[str]:
        """Those that the notebook has assigned or changed since the ranks last got, gave or assigned them."""

        def has_changed(name: str) -> bool:
            with contextlib.suppress(Exception):
                return self._digests_when_assigned[name] != scan(values[name], compare=True).digest
            return False

        return [
            name
            for name in sorted(names)
            if name in values
            and (name in self._assigned_since or self._is_rebound(name, values[name]) or has_changed(name))
        ]

    def parted_from(self, found: Scan, others: Mapping[str, Scan], only_new: bool) -> list[str]:
        """The `others` that share state with this value. `only_new` leaves out what the ranks have had before."""
        shared = {
            at
            for at, one in found.objects.items()
            if is_state(one(), True) and not (only_new and self._is_in_ranks(at))
        }
        return [name for name, other in others.items() if not shared.isdisjoint(other.objects)]

    def holds(self, value: Any) -> bool:
        return self._is_in_ranks(id(value))

    def is_current(self, name: str, values: Mapping[str, Any]) -> bool:
        return name in values and not self._is_rebound(name, values[name])

    def known_classes(self, selection: Selection, sending: list[str]) -> set[type]:
        unchanged = (selection.values[name] for name in selection.scans if name not in sending)
        return {value for value in unchanged if isinstance(value, type) and value in self.classes}

    def _is_rebound(self, name: str, value: Any) -> bool:
        return name in self._bindings and self._bindings[name]() is not value

    def _is_in_ranks(self, address: int) -> bool:
        return address in self._sent_objects and self._sent_objects[address][0]() is not None

    def _matches(self, name: str, found: Scan, value: Any) -> bool:
        """A new object counts as a change even if it is equal, since the ranks' copy of the old one may not be."""
        is_equal = name in self.sent and self.sent[name].digest == found.digest
        return is_equal and not (found.objects and self._is_rebound(name, value))

    def known_objects(self, selection: Selection, sending: list[str], pushed: list[str]) -> dict[int, sent_objects.Key]:
        """The objects about to be sent that the ranks already hold, as part of a name that has not changed."""
        outgoing = {key for name in sending for key in selection.scans[name].objects}
        outgoing -= {key for name in pushed if name in selection.scans for key in selection.scans[name].objects}
        outgoing = set(filter(self._is_in_ranks, outgoing))
        known: dict[int, sent_objects.Key] = {}
        for name, earlier in self.sent.items():
            shared = outgoing & earlier.objects.keys()
            if shared and name not in sending and name in selection.values:
                # A value that can no longer be pickled has changed.
                with contextlib.suppress(Exception):
                    value = selection.values[name]
                    current = selection.scans.get(name) or scan(value, compare=True)
                    if self._matches(name, current, value):
                        # An object of the earlier scan may have died since, and left its id to an unrelated one.
                        known.update((key, self._sent_objects[key][1]) for key in shared & current.objects.keys())
        return known

    def record_arrival(
        self,
        values: Mapping[str, Any],
        sent: dict[str, Scan],
        newly_sent: Iterable[tuple[references.Reference, sent_objects.Key]],
    ) -> None:
        self._sent_objects.update((id(reference()), (reference, key)) for reference, key in newly_sent)
        for name, found in sent.items():
            self._note_shared(name, values[name], found)

    def record_code(self, sent: dict[str, Scan]) -> None:
        for found in sent.values():
            self.read_by_their_code.update(found.findings.needs)
            self.stored_by_their_code |= found.findings.stores
            self.classes.update(found.findings.classes)

    def record_notes(self, notes: list[Notes], selection: Selection, failed: bool) -> None:
        lost = {tuple(key) for one in notes for key in one["lost_objects"]}
        # Dead entries do no harm, and looking for them takes time.
        if lost or len(self._sent_objects) > 2 * self._living_objects:
            self._sent_objects = {
                at: one for at, one in self._sent_objects.items() if one[0]() is not None and one[1] not in lost
            }
            self._living_objects = len(self._sent_objects)
        self.owned_by_ranks = set.intersection(*(set(one["assigned"]) for one in notes))
        self.assigned_somewhere = {name for one in notes for name in one["assigned"]}
        self.may_hold_code = {name for one in notes for name in set(one["names"]) - set(one["plain"])}
        self.rank_names = {name for one in notes for name in one["names"]}
        for name in {name for one in notes for name in one["assigned_now"]}:
            self._note_binding(name, selection.values.get(name, _ABSENT), selection.scans.get(name))
        # A name that a rank has deleted is sent again when a cell next needs it.
        everywhere = self._on_every_rank = set.intersection(*(set(one["names"]) for one in notes))
        self.sent = {name: found for name, found in self.sent.items() if name in everywhere}
        progress = [one["collectives"] for one in notes]
        known = [one for one in progress if one is not None]
        self.process_group_lost = None in progress or (failed and not _are_in_step(known))
        if all(one["classes"] is not None for one in notes):
            living = {token for one in notes for token in one["classes"] or ()}
            self.classes = {cls for cls in self.classes if rebuild.tokens[cls] in living}
            gc.collect()

    def record_pulled(self, serial: int, values: dict[str, Any], gathered: list[str]) -> None:
        for name, value in values.items():
            self._note_binding(name, value, None)
            found = None
            # After a cell with ranks=, the others may still lack it.
            if name in self._on_every_rank:
                with contextlib.suppress(Exception):
                    self._note_shared(name, value, found := scan(value, compare=True))
            if name not in gathered:
                with contextlib.suppress(Exception):
                    if found is None or not found.is_only_data:
                        found = scan(value, list_objects=True, to_notebook=True)
                    keys = sent_objects.keys_of_pulled(serial, name, found.objects.values())
                    self._sent_objects.update((id(one()), (one, key)) for one, key in keys)

    def _note_shared(self, name: str, value: Any, found: Scan) -> None:
        # The regions' owners would keep the value's memory alive.
        found.findings.regions = [(start, end, None) for start, end, _ in found.findings.regions]
        self.sent[name] = found
        self._note_binding(name, value, found)

    def _note_binding(self, name: str, value: Any, found: Scan | None) -> None:
        self._bindings[name] = (
            (lambda: value) if type(value) in (bool, int, float, type(None)) else references.to(value)
        )
        self._assigned_since.discard(name)
        self._digests_when_assigned.pop(name, None)
        if found is not None and found.objects:
            self._digests_when_assigned[name] = found.digest


def _are_in_step(progress: list[dict[str, int]]) -> bool:
    """Whether all the members of each process group have it, and have begun as many collectives in it."""
    for group in {group for calls in progress for group in calls}:
        members = json.loads(group.partition(" ")[2])
        if len({progress[rank].get(group) for rank in members if rank < len(progress)}) > 1:
            return False
    return True
