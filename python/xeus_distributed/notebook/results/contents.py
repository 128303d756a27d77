"""What one run has left at one moment, as the catalogue ranks it."""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

from ... import _core


class Way(NamedTuple):
    """One way to get a name: an entry, and its peers' shards. `choice` in `catalogue.hpp` explains the fields."""

    entry: _core.Entry
    peers: list[_core.Entry]
    is_whole: bool
    other_parts: list[int]


class Offer(NamedTuple):
    """What `%distributed recover` binds of a run. The advice and the listing describe the same."""

    lead: Way
    """The latest whole step."""
    names: list[str]
    """The lead's names, and then what only other entries have."""


class Contents:
    """A run's entries, ranked for each name by the catalogue.

    The `hidden` entries, by id, are results that this kernel has bound. They are compared, and not offered.
    """

    def __init__(self, entries: list[_core.Entry], hidden: Set[str], discarded: Set[str]) -> None:
        self._catalogue = _core.Catalogue([entry for entry in entries if not entry.damage])
        self.entries = self._catalogue.entries()
        self.damage = [entry.damage for entry in entries if entry.damage]
        self._hidden, self._discarded = hidden, discarded
        self._ways: dict[str, list[Way]] = {}

    def ways(self, name: str, with_everything: bool = False) -> list[Way]:
        """The best first. Bound results and the autosaves of a run that succeeded count only `with_everything`."""
        if name not in self._ways:
            self._ways[name] = [
                Way(self.entries[way.main], [self.entries[peer] for peer in way.peers], way.is_whole, way.other_parts)
                for way in self._catalogue.best_for(name)
            ]
        return [way for way in self._ways[name] if with_everything or self._is_offered(way.entry)]

    def _is_offered(self, entry: _core.Entry) -> bool:
        return entry.id not in self._hidden and not entry.is_outdated

    def names(self, with_everything: bool = False) -> list[str]:
        """All that can be recovered, apart from small variables."""
        ordered = sorted(self.entries, key=lambda entry: (-entry.attempt, -entry.step, entry.task, entry.member))
        names = dict.fromkeys(name for entry in ordered for name in entry.names)
        return [name for name in names if name not in self._discarded and self.ways(name, with_everything)]

    def offer(self, with_everything: bool = False) -> Offer | None:
        best = {name: self.ways(name, with_everything)[0] for name in self.names(with_everything)}
        if not best:
            return None
        leads = {way.entry.id: way for way in best.values()}
        lead = max(leads.values(), key=lambda way: (bool(way.entry.trained), way.entry.attempt, way.entry.step))
        worth_binding = {entry_id: {*way.entry.asked, *way.entry.trained} for entry_id, way in leads.items()}
        others = [name for name, way in best.items() if name in worth_binding[way.entry.id]]
        return Offer(lead, list(dict.fromkeys([*(name for name in lead.entry.names if name in best), *others])))

    def is_trained(self, name: str) -> bool:
        return any(name in way.entry.trained for way in self.ways(name)[:1])

    def attempts(self, name: str) -> dict[int, float]:
        """The attempts that have the name, the best first, each with the seconds that it had run."""
        seconds: dict[int, float] = {}
        for way in self.ways(name):
            seconds[way.entry.attempt] = max(way.entry.milliseconds / 1000, seconds.get(way.entry.attempt, 0))
        return seconds

    def has_batches(self) -> bool:
        return any(entry.kind == _core.Kind.BATCHES for entry in self.entries)
