"""One rank's share of a map: it takes batches as it becomes free, and writes down what each gave."""

from __future__ import annotations

import array
import math
import pickle
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from ..common.tracebacks import without_launcher
from . import records, rows
from .draws import Draws
from .items import Items
from .journal import Journal
from .team import Team

_SECONDS_IN_A_CLAIM = 0.02
_PROBES = 8
_LEAST_FAILURES = 32


def batches_of(missing: Sequence[Sequence[int]], size: int) -> list[tuple[int, int]]:
    """Cuts the missing stretches into batches.

    The first few are spread over all the items, so that a bad stretch does not look like a bad function.
    """
    batches = [(first, min(first + size, stop)) for start, stop in missing for first in range(start, stop, size)]
    stride = max(1, len(batches) // _PROBES)
    return batches[::stride] + [batch for place, batch in enumerate(batches) if place % stride]


class Worker:
    """Calls the function on the batches that this rank claims, and writes each result or error to the journal.

    A batch that fails is halved and tried again, to find the items at fault.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        items: Items,
        digests: array.array[int],
        batch_size: int | None,
        journal: Journal,
        draws: Draws,
    ) -> None:
        self._function, self._items, self._digests, self._journal = function, items, digests, journal
        self._batch_size, self._draws = batch_size, draws
        self._end_of_claim = 0
        self._done = self._failed = 0

    def work(self, team: Team, batches: list[tuple[int, int]], ranks: int, may_give_up: bool) -> None:
        hopeless_at = max(_LEAST_FAILURES, (_PROBES + 1) * (self._batch_size or 1)) if may_give_up else math.inf
        count = 1
        while True:
            claim = team.claim(count, self._done, self._failed)
            self._done = self._failed = 0
            claimed = batches[claim.first : claim.first + count]
            if not claimed or (not claim.done and claim.failed >= hopeless_at):
                return
            began_at, self._end_of_claim = time.perf_counter(), claimed[-1][1]
            for start, stop in claimed:
                self._do(start, stop)
            # Quick batches are claimed several at a time, and ever fewer towards the end.
            fitting = len(claimed) * _SECONDS_IN_A_CLAIM / (time.perf_counter() - began_at)
            share = (len(batches) - claim.first - count) / (4 * ranks)
            count = max(1, int(min(fitting, share, 2 * count))) if claim.done or self._done else 1

    def _do(self, start: int, stop: int) -> None:
        failure = None
        try:
            if self._batch_size is None:
                value = [self._function(self._items.one(start))]
            else:
                value = rows.plain(self._function(self._items.part(start, stop)))
        except Exception as error:
            # Whatever the user's function raises is kept as its items' failure, and the map goes on.
            failure = _portable(error)
        # The error is gone by now, and with it the batch's memory, which may be what was lacking.
        if failure is not None and stop - start > 1 and not self._items.have_changed(start, self._digests[start:stop]):
            self._do(start, middle := (start + stop) // 2)
            self._do(middle, stop)
        elif failure is not None:
            for position in range(start, stop):
                self._write_failure(position, failure)
        elif self._batch_size is not None and (problem := rows.problem_with(value, stop - start)):
            given = f"the {stop - start} items from {start} on" if stop - start > 1 else f"item {start}"
            raise ValueError(f"map's function returned {problem} for {given}, and has to return one row for each item")
        else:
            self._write(start, stop, value)

    def _write(self, start: int, stop: int, value: Any) -> None:
        # The generators are checked once for each claim, since that takes longer than a quick item does.
        if stop == self._end_of_claim:
            self._draws.look()
        try:
            pieces = records.encode((start, stop, self._digests[start:stop].tobytes(), False, self._draws.moved), value)
        except Exception as error:
            # Pickling a result can raise anything. The rows are tried one by one, so that only those at fault fail.
            if stop - start == 1:
                self._write_failure(start, _portable(pickle.PicklingError(f"its result cannot be pickled: {error}")))
                return
            for offset in range(stop - start):
                self._write(start + offset, start + offset + 1, rows.cut(value, offset, offset + 1))
        else:
            self._journal.add(pieces)
            self._done += stop - start

    def _write_failure(self, position: int, failure: tuple[bytes, str]) -> None:
        self._journal.add(records.encode((position, position + 1, b"", True), failure))
        self._failed += 1


def _portable(error: Exception) -> tuple[bytes, str]:
    """The pickled error, and its traceback as text."""
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = without_launcher(shown.stack)
    try:
        pickle.loads(pickled := pickle.dumps(error))
    except Exception:
        # Pickling or unpickling an error can raise anything. A `RuntimeError` then carries its text.
        pickled = pickle.dumps(RuntimeError("".join(shown.format_exception_only()).strip()))
    return pickled, "".join(shown.format())
