"""Undoes what skipped fetches leave behind. Without the turns between them, they may fetch and cache other rows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ...transfer.sent_generators import is_generator
from . import bulk, slots
from .kinds import Kind, Sorter
from .walk import Found, Scope, Walk

_MOST_BYTES = 64 << 20


@contextlib.contextmanager
def side_effects_undone(scope: Scope) -> Iterator[None]:
    """A point has only what differed from the loop's beginning, so the objects must be as they were then."""
    walk = Walk(scope, with_assigned=False)
    data = (found.value for found in walk.found.values() if found.kind is Kind.BULK and not found.is_weight)
    copies = bulk.copies_of_smallest((value for value in data if not is_generator(value)), _MOST_BYTES, walk.sorter)
    yield
    sorter = Sorter()
    for found in walk.found.values():
        if found.kind is Kind.HOLDER and found.is_users:
            _put_back(found, sorter)
    for address, contents in copies.items():
        found = walk.found[address]
        if bulk.digest_again(found.value) != found.digest:
            bulk.refill(found.value, contents)


def _put_back(found: Found, sorter: Sorter) -> None:
    before, now = found.slots, slots.of(found.value)
    # No point has a file that a fetch has opened, or an iterator that it has begun.
    kept = {step for step, part in now.items() if sorter.kind_of(part) in (Kind.FIXED, Kind.ITERATOR)}
    changed = {step: part for step, part in before.items() if step not in now or now[step] is not part}
    changed = {step: part for step, part in changed.items() if step not in kept}
    added = [step for step in now if step not in before and step not in kept]
    if changed or added:
        order = [step for step in before | now if slots.is_content(step) and (step in before or step in kept)]
        slots.assign(found.value, changed, added, order if any(map(slots.is_content, (*changed, *added))) else None)
