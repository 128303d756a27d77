"""Chooses the earlier map whose batches a map takes over."""

from __future__ import annotations

import array
import collections
import os
from collections.abc import Iterable

from ..common import notices
from ..transfer.fingerprints.exact import CODE
from . import stored_maps
from .identity import Note, unreadable_in
from .items import UNKNOWN
from .stored_maps import StoredMap
from .team import Team

_NAMED_INPUTS = 4


class Unclear(Exception):
    """The run that the user has named does not exist, or it is not known which of its maps is meant."""


class Chooser:
    """Compares a new map with the stored ones, to pick the one whose batches it takes over.

    The chosen map is claimed, so that no other map of this cell gets it.
    """

    def __init__(self, team: Team, note: Note, digests: array.array[int]) -> None:
        self._team, self._note, self._now = team, note, note.states[0]
        self._items = collections.Counter(digests)
        del self._items[UNKNOWN]
        self._stored = stored_maps.all_in(team.stores_to_read())

    def of_own_run(self) -> StoredMap | None:
        """The same map from an earlier attempt of this run. A restart takes it over without `resume=`."""
        return self._claim_best(stored for stored in self._with_same_function() if stored.run == self._note.run)

    def of_any_run(self) -> StoredMap | None:
        if (chosen := self._claim_best(self._with_same_function())) is not None:
            return chosen
        similar = [
            stored
            for stored in self._available()
            if stored.note is None or stored.note.directory == self._note.directory
        ]
        similar.sort(key=self._distance_to)
        for stored in similar:
            if self._has_same_settings(stored) and self.differences(stored) and self._count_in(stored):
                notices.say(
                    f"map took nothing over from {stored.run}, since {self.why_not(stored)}. If those results are "
                    f'still right, resume="{stored.run}" takes them'
                )
                break
        return None

    def of_named_run(self, words: str) -> StoredMap | None:
        """`words` are "RUN", or "RUN/N" for the run's Nth map."""
        run, _, wanted = words.partition("/")
        maps = [stored for stored in self._stored if run in (stored.run, stored.folder.parents[1].name)]
        if not maps and not any(run in os.listdir(store) for store in self._team.stores() if os.path.isdir(store)):
            raise Unclear(f'resume="{words}": there is no such run. %distributed runs lists them')
        numbers = _numbers_of([stored for stored in maps if self._has_same_settings(stored)] or maps)
        if wanted and wanted not in numbers.values():
            raise Unclear(f'resume="{words}": the run has no such map')
        usable = [stored for stored in self._available() if stored.name in numbers and self._count_in(stored)]
        if wanted:
            fitting = [stored for stored in usable if numbers[stored.name] == wanted]
        elif own := [
            stored for stored in self._with_same_function() if stored.name in numbers and self._count_in(stored)
        ]:
            fitting = own
        else:
            fitting = self._fitting(
                run, [stored for stored in usable if self._has_same_settings(stored)], maps, numbers
            )
        # A cell that has failed again has the named run's batches in a later run, and more besides.
        chosen = self._claim_best([*fitting, *self._with_same_function()])
        if chosen is None and usable:
            notices.say(
                f"map took nothing over from {run}, whose maps are others than this one. If one is the same after "
                f"all, name it: {self._listed(run, usable, numbers)}"
            )
        elif chosen is None:
            notices.say(f"map took nothing over from {run}, which has no batches left for these items")
        return chosen

    def _fitting(
        self, run: str, usable: list[StoredMap], maps: list[StoredMap], numbers: dict[str, str]
    ) -> list[StoredMap]:
        """Those of a named run's maps that this map may stand for. Raises `Unclear` if that is in doubt.

        By naming the run, the user allows the function to differ, but not in an input that told the run's maps apart.
        """
        is_only_map = len(set(numbers.values())) == 1 and not any(stored.number for stored in maps)
        if is_only_map and not (self._note.settings and any(stored.note is None for stored in usable)):
            return usable
        notes = [stored.note for stored in maps if stored.name in numbers and stored.note is not None]
        varying = {label for note in notes for label in note.varying}
        # Maps that looked alike may have differed in the very part that cannot be read.
        is_blind = bool(unreadable_in(self._now)) and any(note.repeat for note in notes)
        fitting, doubtful = list[StoredMap](), list[StoredMap]()
        for stored in usable:
            if (note := stored.note) is None:
                is_sure = stored.number < len(numbers) and not self._note.settings
            elif (note.name, note.repeat) != (self._note.name, self._note.repeat):
                continue
            else:
                differing = varying.intersection(self._changed_since(note))
                if any(label in self._now and not label.startswith(CODE) for label in differing):
                    continue
                is_sure = not (differing or is_blind)
            (fitting if is_sure else doubtful).append(stored)
        if len({numbers[stored.name] for stored in fitting}) > 1 or (doubtful and not fitting):
            raise Unclear(
                f'resume="{run}": the run had several maps, and it is not clear which of them this one is. Name it: '
                f"{self._listed(run, fitting or doubtful, numbers)}"
            )
        return fitting

    def _listed(self, run: str, maps: list[StoredMap], numbers: dict[str, str]) -> str:
        by_number = {numbers[stored.name]: stored for stored in maps}
        return " or ".join(
            f'resume="{run}/{number}" ({stored.items.total()} results)' for number, stored in by_number.items()
        )

    def differences(self, found: StoredMap) -> list[str]:
        """The inputs that are not known to be the same."""
        if found.note is None:
            return ["the function"]
        return list(dict.fromkeys([*self._changed_since(found.note), *unreadable_in(self._now)]))

    def why_not(self, found: StoredMap) -> str:
        if found.note is None:
            return "that run has no record of its function"
        if changed := self._changed_since(found.note):
            return f"{_in_words(changed)} {'differs' if len(changed) == 1 else 'differ'}"
        return f"{_in_words(unreadable_in(self._now))} cannot be compared"

    def _changed_since(self, note: Note) -> list[str]:
        """The labels of the inputs that differ from the note's.

        A generator that an earlier take-over in this cell has branched counts as unchanged.
        """
        stands_for = self._team.maps.stands_for
        return [
            label
            for label in note.differences(self._now)
            if stands_for.get((label, self._now.get(label, "")), set()).isdisjoint(
                state.get(label) for state in note.states
            )
        ]

    def _available(self) -> list[StoredMap]:
        """The maps whose batches have the right form, and are neither this cell's results nor taken by it."""
        cell, with_failures = self._note.cell, self._team.maps.with_failures
        return [
            stored
            for stored in self._stored
            if stored.written_at and not stored.is_claimed_by(cell)
            if stored.note is None
            or (
                stored.note.is_batched == self._note.is_batched
                and (stored.note.cell != cell or stored.name in with_failures)
            )
        ]

    def _with_same_function(self) -> list[StoredMap]:
        """The maps that had this very function."""
        own = self._note.directory, self._note.settings, self._note.repeat
        return [
            stored
            for stored in self._available()
            if stored.note is not None and (stored.note.directory, stored.note.settings, stored.note.repeat) == own
            if not self.differences(stored)
        ]

    def _distance_to(self, stored: StoredMap) -> tuple[bool, int, int]:
        has_other_name = stored.note is not None and stored.note.name != self._note.name
        return has_other_name, len(self.differences(stored)), -stored.written_at

    def _has_same_settings(self, stored: StoredMap) -> bool:
        return stored.note is None or stored.note.settings == self._note.settings

    def _count_in(self, stored: StoredMap) -> int:
        """How many of this map's items the stored map has results for."""
        return (stored.items & self._items).total()

    def _claim_best(self, maps: Iterable[StoredMap]) -> StoredMap | None:
        ranked = sorted(maps, key=lambda stored: (self._count_in(stored), stored.written_at), reverse=True)
        return next((stored for stored in ranked if self._count_in(stored) and stored.claim(self._note.cell)), None)


def _numbers_of(maps: list[StoredMap]) -> dict[str, str]:
    """By name, the N of "RUN/N". The second format counted the calls of each function apart."""
    if all(stored.note is not None for stored in maps):
        return {stored.name: str(stored.number + 1) for stored in maps}
    calls = sorted({(stored.number, stored.folder.name.partition(".")[0]) for stored in maps})
    return {stored.name: str(calls.index((stored.number, stored.folder.name.partition(".")[0])) + 1) for stored in maps}


def _in_words(labels: list[str]) -> str:
    more = len(labels) - _NAMED_INPUTS
    return ", ".join(labels[:_NAMED_INPUTS]) + (f" and {more} more" if more > 0 else "")
