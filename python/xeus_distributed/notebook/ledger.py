"""What the notebook knows of a group's ranks, so that each cell sends only what has changed."""

from __future__ import annotations

import contextlib
import json
import weakref
from collections.abc import Iterable
from typing import Any

from ..transfer import anchors
from ..transfer.survey import Survey, has_identity, survey
from .environment import Surroundings
from .outgoing import Selection
from .settings import Settings


class Ledger:
    def __init__(self) -> None:
        self.owned_by_ranks: set[str] = set()
        """Names that every rank has assigned itself."""
        self.may_hold_code: set[str] = set()
        """Names that some rank has assigned, apart from numbers, tensors and the like."""
        self.read_by_their_code: set[str] = set()
        """The globals of the functions that the group's cells have defined or were sent."""
        self.rank_names: set[str] = set()
        self.process_group_lost = False
        self.classes: set[type] = set()
        """Ranks send instances home without their class, so it must live on even if the notebook redefines it."""
        self.surroundings = Surroundings()
        self.settings = Settings()
        self._on_every_rank: set[str] = set()
        self._sent: dict[str, Survey] = {}
        self._anchors: dict[int, tuple[weakref.ref[Any], anchors.Key]] = {}

    def stale_names(self, selection: Selection, pushed: list[str]) -> list[str]:
        return [name for name, found in selection.surveys.items() if name in pushed or not self._matches(name, found)]

    def replaced_objects(self, selection: Selection, sending: list[str], pushed: list[str]) -> list[str]:
        """The names whose objects, such as a model that the ranks have trained, are about to be lost unasked."""
        again = (name for name in sending if name not in pushed and name in self._sent)
        return [
            name for name in again if self._sent[name].objects or isinstance(selection.values[name], list | dict | set)
        ]

    def rebound_names(self, selection: Selection) -> list[str]:
        """The names that the notebook has given another object since it sent them."""
        return [
            name
            for name, earlier in self._sent.items()
            if has_identity(value := selection.values.get(name))
            and not any(reference() is value for reference in earlier.objects.values())
        ]

    def known_classes(self, selection: Selection, sending: list[str]) -> set[type]:
        unchanged = (selection.values[name] for name in selection.surveys if name not in sending)
        return {value for value in unchanged if isinstance(value, type) and value in self.classes}

    def _matches(self, name: str, found: Survey) -> bool:
        return name in self._sent and self._sent[name].digest == found.digest

    def known_objects(self, selection: Selection, sending: list[str], pushed: list[str]) -> dict[int, anchors.Key]:
        """The objects about to be sent that the ranks already hold, as part of a name that has not changed."""
        outgoing = {key for name in sending for key in selection.surveys[name].objects}
        outgoing -= {key for name in pushed for key in selection.surveys[name].objects}
        outgoing = {key for key in outgoing if key in self._anchors and self._anchors[key][0]() is not None}
        known: dict[int, anchors.Key] = {}
        for name, earlier in self._sent.items():
            shared = outgoing & earlier.objects.keys()
            if shared and name not in sending and name in selection.values:
                # A value that can no longer be pickled has changed.
                with contextlib.suppress(Exception):
                    if self._matches(name, selection.surveys.get(name) or survey(selection.values[name], compare=True)):
                        known.update((key, self._anchors[key][1]) for key in shared)
        return known

    def record(
        self,
        notes: list[dict[str, Any]],
        sent: dict[str, Survey],
        anchored: Iterable[tuple[weakref.ref[Any], anchors.Key]],
        failed: bool,
    ) -> None:
        self.read_by_their_code.update(name for found in sent.values() for name in found.findings.needs)
        self.classes.update(cls for found in sent.values() for cls in found.findings.classes)
        if all(one["loaded"] for one in notes):
            self._sent.update(sent)
            self.surroundings = Surroundings()
            self._anchors.update((id(reference()), (reference, key)) for reference, key in anchored)
        lost = {tuple(key) for one in notes for key in one["lost_anchors"]}
        self._anchors = {
            at: anchor for at, anchor in self._anchors.items() if anchor[0]() is not None and anchor[1] not in lost
        }
        self.owned_by_ranks = set.intersection(*(set(one["assigned"]) for one in notes))
        self.may_hold_code = {name for one in notes for name in set(one["assigned"]) - set(one["plain"])}
        self.rank_names = {name for one in notes for name in one["names"]}
        # A name that a rank has deleted is sent again when a cell next needs it.
        everywhere = self._on_every_rank = set.intersection(*(set(one["names"]) for one in notes))
        self._sent = {name: found for name, found in self._sent.items() if name in everywhere}
        progress = [one["collectives"] for one in notes]
        self.process_group_lost = None in progress or (failed and not _are_in_step(progress))

    def record_pulled(self, serial: int, values: dict[str, Any], pulled: list[str]) -> None:
        for name, value in values.items():
            # After a cell with ranks=, the others may still lack it.
            if name in self._on_every_rank:
                with contextlib.suppress(Exception):
                    self._sent[name] = survey(value, compare=True)
            if name in pulled:
                self._anchors.update(
                    (id(one()), (one, key)) for one, key in anchors.keys_of_pulled(serial, name, value)
                )


def _are_in_step(progress: list[dict[str, int]]) -> bool:
    """Whether all the members of each process group have it, and have begun as many collectives in it."""
    for group in {group for calls in progress for group in calls}:
        members = json.loads(group.partition(" ")[2])
        if len({progress[rank].get(group) for rank in members if rank < len(progress)}) > 1:
            return False
    return True
