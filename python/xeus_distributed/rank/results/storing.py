"""Finds a save its place: the run's folder, with or without frozen weights, or else the kernel's memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from ... import _core
from .. import link
from . import pausing
from .run_folder import RunFolder
from .savable import Savable

_SHARE_FOR_FROZEN = 8
"""Frozen weights may take one part in this many of the store's budget."""


def anywhere(
    savable: Savable, entry: _core.Entry, folder: RunFolder | None, cell: int, still_working: Callable[[], None]
) -> None:
    try:
        to_disk(savable, entry, folder, still_working)()
        assert folder is not None
        folder.announce(cell, entry)
    except _core.Refusal as error:
        link.notice(f"the store takes no save ({error}), so it is kept in memory until the kernel or job ends")
        savable.put_back_frozen()
        _to_memory(savable, entry, cell, still_working)


def to_disk(
    savable: Savable, entry: _core.Entry, folder: RunFolder | None, still_working: Callable[[], None]
) -> Callable[[], None]:
    """Copies the values out. Returns a function that flushes the copies. The originals may change once this returns."""
    if folder is None:
        raise _core.Refusal("this cell has no store")
    if _SHARE_FOR_FROZEN * savable.size_of_frozen() > folder.budget():
        savable.leave_out_frozen()
    try:
        return _write(savable, entry, folder, still_working)
    except _core.Refusal:
        # A quota does not show in the free space.
        if not savable.leave_out_frozen():
            raise
        return _write(savable, entry, folder, still_working)


def _write(
    savable: Savable, entry: _core.Entry, folder: RunFolder, still_working: Callable[[], None]
) -> Callable[[], None]:
    size = savable.packing.size
    size = size if _SHARE_FOR_FROZEN * size < folder.budget() else savable.packing.exact_size()
    with pausing.needing_no_lock():
        folder.make_room(entry, size * (entry.ranks if entry.is_sharded else 1))
    writer = folder.new_writer()

    def put(data: Any) -> str:
        with pausing.needing_no_lock():
            still_working()
            return writer.put(data, still_working)

    def commit() -> None:
        with contextlib.closing(writer), pausing.needing_no_lock():
            writer.commit(entry, still_working)
        # The save is safe by now, and tidying up is tried again after the next.
        with contextlib.suppress(_core.Refusal), pausing.needing_no_lock():
            if entry.round or entry.attempt:
                folder.drop_unneeded()
            folder.keep_within_budget()

    try:
        entry.place, entry.index = _core.Place.BLOBS, savable.packing.to_disk(put)
    except BaseException:
        writer.close()
        raise
    return commit


def _to_memory(savable: Savable, entry: _core.Entry, cell: int, still_working: Callable[[], None]) -> None:
    """Leaves out what does not fit there either, the largest first."""
    while True:
        try:
            return link.hand_over(cell, savable.packing.to_memory(entry, lambda *_: still_working()), entry)
        except (_core.Refusal, MemoryError) as error:
            savable.leave_out_largest(entry, f"it does not fit in memory: {error}")
