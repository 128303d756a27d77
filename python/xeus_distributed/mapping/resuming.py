"""Takes over the batches that an earlier map had finished, for each item that is unchanged."""

from __future__ import annotations

import array
import collections
import itertools
from typing import NamedTuple

from . import records, rows
from .items import UNKNOWN
from .journal import Facts, Journal
from .stored_maps import StoredMap

_TAKEN = "taken"


class Taken(NamedTuple):
    has_result: bytearray
    """A 1 for each item that has its result."""
    left: int
    """How many results were not taken."""
    drawn: list[str]
    """The names of the random generators that the earlier map drew from."""


def take_over(earlier: StoredMap, digests: array.array[int], journal: Journal) -> Taken:
    """Copies what can be used."""
    has_result, left, drawn = bytearray(len(digests)), 0, set[str]()
    places = collections.defaultdict(list)
    for position in reversed(range(len(digests))):
        places[digests[position]].append(position)
    places.pop(UNKNOWN, None)
    for record in earlier.good_records(checks=True):
        try:
            value = record.load()
        except Exception:
            left += len(digests)
            continue
        drawn.update(Facts(*record.facts).drawn)
        olds = array.array("Q", Facts(*record.facts).digests)
        matches = [(offset, places[one].pop()) for offset, one in enumerate(olds) if places.get(one)]
        left += len(olds) - len(matches)
        for _, group in itertools.groupby(enumerate(matches), lambda one: (one[1][0] - one[0], one[1][1] - one[0])):
            run = [match for _, match in group]
            (offset, start), stop = run[0], run[0][1] + len(run)
            facts = start, stop, digests[start:stop].tobytes(), False, tuple(drawn)
            journal.add(records.encode(facts, rows.cut(value, offset, offset + len(run))), _TAKEN)
            has_result[start:stop] = b"\1" * len(run)
    # Until now, the next resume would have gone back to the earlier map.
    journal.rename(_TAKEN, f"{_TAKEN}.batches")
    return Taken(has_result, left, sorted(drawn))
