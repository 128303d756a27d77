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
    """What a map has taken over from an earlier one."""

    has_result: bytearray
    """A 1 for each item that has its result."""
    left: int
    """How many results were not taken."""
    drawn: list[str]
    """The names of the random generators that the earlier map drew from."""


def take_over(earlier: StoredMap, digests: array.array[int], journal: Journal) -> Taken:
    """Copies into the journal each of the earlier map's results whose item is among `digests`."""
    has_result, left, drawn = bytearray(len(digests)), 0, set[str]()
    places = collections.defaultdict(list)
    for position in reversed(range(len(digests))):
        places[digests[position]].append(position)
    places.pop(UNKNOWN, None)
    for record in earlier.good_records(checks=True):
        try:
            value = record.load()
        except Exception:
            # Unpickling can raise anything, as when a class is gone, and those items are then computed again. The large
            # count keeps the earlier map from being deleted.
            left += len(digests)
            continue
        drawn.update(Facts(*record.facts).drawn)
        stored = array.array("Q", Facts(*record.facts).digests)
        matches = [(offset, places[digest].pop()) for offset, digest in enumerate(stored) if places.get(digest)]
        left += len(stored) - len(matches)
        # A group is a stretch of matches that are consecutive both in the old batch and among the new items.
        for _, group in itertools.groupby(
            enumerate(matches), lambda pair: (pair[1][0] - pair[0], pair[1][1] - pair[0])
        ):
            stretch = [match for _, match in group]
            (offset, start), stop = stretch[0], stretch[0][1] + len(stretch)
            facts = start, stop, digests[start:stop].tobytes(), False, tuple(drawn)
            journal.add(records.encode(facts, rows.cut(value, offset, offset + len(stretch))), _TAKEN)
            has_result[start:stop] = b"\1" * len(stretch)
    # Only a `.batches` file is read, so a resume after an unfinished copy goes back to the earlier map.
    journal.rename(_TAKEN, f"{_TAKEN}.batches")
    return Taken(has_result, left, sorted(drawn))
