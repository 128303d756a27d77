"""Puts a map's batches together, once for each node."""

from __future__ import annotations

import pickle
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .. import _core
from ..errors import MapError
from ..transfer import sources
from ..transfer.garbage import without_collection
from . import records, rows
from .items import Items
from .journal import Facts

_NAMED_ITEMS = 10


class _Batch(NamedTuple):
    start: int
    stop: int
    has_failed: bool
    value: Any


@without_collection
def write(paths: Iterable[str], items: Items, keeps_errors: bool, kept_in: str) -> tuple[_core.MemoryFile, bool]:
    """One record, whose value is the result or the error to raise, and whether every item has its result.

    `kept_in` is the run that has all the batches, if there is one.
    """
    batches = sorted(
        (batch for path in paths for record in records.read(path) for batch in _load(record)),
        key=lambda batch: batch.start,
    )
    failed = [batch for batch in batches if batch.has_failed]
    good = [batch for batch in batches if not batch.has_failed]
    done = sum(batch.stop - batch.start for batch in good)
    is_whole = done + len(failed) == items.count
    if not is_whole or (failed and not keeps_errors):
        value: Any = _describe(failed, done, items.count, kept_in)
    else:
        spans = [range(batch.start, batch.stop) for batch in good]
        results = rows.with_labels([batch.value for batch in good], spans, items.labels())
        value = _with_errors(batches, iter(results)) if keeps_errors else rows.join(results)
    pieces = records.encode(is_whole and (keeps_errors or not failed), value, has_checksum=False)
    _core.require_memory(sum(map(len, pieces)))
    file = _core.MemoryFile()
    for piece in filter(len, pieces):
        file.append(piece)
    file.seal()
    return file, done == items.count


def _with_errors(batches: list[_Batch], results: Iterator[Any]) -> list[Any]:
    parts = ([_error_in(batch)] if batch.has_failed else rows.one_by_one(next(results)) for batch in batches)
    return [row for part in parts for row in part]


@without_collection
def read(path: str) -> Any:
    (record,) = records.read(path)
    if not record.facts:
        raise MapError(*record.load())
    return record.load()


def _load(record: records.PickledRecord) -> list[_Batch]:
    start, stop, _, has_failed, _ = Facts(*record.facts)
    try:
        return [_Batch(start, stop, has_failed, record.load())]
    except Exception as error:
        # Unpickling runs the result's own code, which can raise anything. Each item of the batch then counts as failed.
        text = f"its result cannot be unpickled ({type(error).__name__}: {error})"
        failure = pickle.dumps(pickle.UnpicklingError(text)), f"UnpicklingError: {text}"
        return [_Batch(position, position + 1, True, failure) for position in range(start, stop)]


def _error_in(batch: _Batch) -> Exception:
    error = pickle.loads(batch.value[0])
    error.add_note(sources.with_labels(batch.value[1]).rstrip())
    return error


def _describe(failed: list[_Batch], done: int, count: int, kept_in: str) -> tuple[str, list[int], str]:
    if not failed:
        return f"only {done} of the {count} results arrived", [], ""
    places = [batch.start for batch in failed]
    named = ", ".join(map(str, places[:_NAMED_ITEMS])) + (", …" if len(places) > _NAMED_ITEMS else "")
    first = sources.with_labels(failed[0].value[1]).rstrip()
    cause = f"Item {places[0]}: {first.splitlines()[-1]}"
    if done + len(failed) < count:
        return f"the map ended early, since all of the {len(failed)} items that it tried failed. {cause}", places, first
    kept = f' The other {done} are kept for resume=True, or for resume="{kept_in}" if you change the function.'
    kept = kept if done and kept_in else ""
    return f"{len(failed)} of {count} items failed: {named}.{kept} {cause}", places, first
