"""Puts a map's batches together, once for each node."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

from .. import _core
from ..errors import MapError
from ..transfer import sources
from ..transfer.garbage import collection_paused
from . import records, rows
from .journal import Facts

_NAMED_ITEMS = 10


class _Batch(NamedTuple):
    start: int
    stop: int
    has_failed: bool
    value: Any


@collection_paused()
def write(paths: Iterable[str], count: int, keeps_errors: bool, is_stored: bool) -> _core.MemoryFile:
    """One record, whose value is the result or the error to raise."""
    batches = sorted(
        (one for path in paths for record in records.read(path) for one in _load(record)), key=lambda one: one.start
    )
    failed = [one for one in batches if one.has_failed]
    done = sum(one.stop - one.start for one in batches) - len(failed)
    is_whole = done + len(failed) == count
    if not is_whole or (failed and not keeps_errors):
        value: Any = _describe(failed, done, count, is_stored)
    elif keeps_errors:
        value = [row for one in batches for row in ([_error_in(one)] if one.has_failed else rows.one_by_one(one.value))]
    else:
        value = rows.join([one.value for one in batches])
    pieces = records.encode(is_whole and (keeps_errors or not failed), value, has_checksum=False)
    _core.require_memory(sum(map(len, pieces)))
    file = _core.MemoryFile()
    for piece in filter(len, pieces):
        file.append(piece)
    file.seal()
    return file


@collection_paused()
def read(path: str) -> Any:
    (record,) = records.read(path)
    if not record.facts:
        raise MapError(*record.load())
    return record.load()


def _load(record: records.Record) -> list[_Batch]:
    start, stop, _, has_failed = Facts(*record.facts)
    try:
        return [_Batch(start, stop, has_failed, record.load())]
    except Exception as error:
        text = f"its result cannot be unpickled ({type(error).__name__}: {error})"
        failure = pickle.dumps(pickle.UnpicklingError(text)), f"UnpicklingError: {text}"
        return [_Batch(one, one + 1, True, failure) for one in range(start, stop)]


def _error_in(batch: _Batch) -> Exception:
    error = pickle.loads(batch.value[0])
    error.add_note(sources.with_labels(batch.value[1]).rstrip())
    return error


def _describe(failed: list[_Batch], done: int, count: int, is_stored: bool) -> tuple[str, list[int], str]:
    if not failed:
        return f"only {done} of the {count} results arrived", [], ""
    places = [one.start for one in failed]
    named = ", ".join(map(str, places[:_NAMED_ITEMS])) + (", …" if len(places) > _NAMED_ITEMS else "")
    first = sources.with_labels(failed[0].value[1]).rstrip()
    cause = f"Item {places[0]}: {first.splitlines()[-1]}"
    if done + len(failed) < count:
        return f"the map ended early, since all of the {len(failed)} items that it tried failed. {cause}", places, first
    kept = f" The other {done} are kept for resume=True." if done and is_stored else ""
    return f"{len(failed)} of {count} items failed: {named}.{kept} {cause}", places, first
