"""Packs a sweep's items one by one, so that a trial rebuilds only its own."""

from __future__ import annotations

import functools
import io
import itertools
from collections.abc import Mapping
from typing import Any

from ...common.cell_format import ITEMS
from ...transfer import parcel, scan
from ...transfer.pickler import Pickler
from ...transfer.regions import LARGE, Later
from ...transfer.sent_generators import SentGenerators


def pack_apart(
    values: Mapping[str, Any], scans: Mapping[str, scan.Scan], generators: SentGenerators
) -> tuple[list[int], list[Later]] | None:
    """Where each item starts among the buffers, and the buffers. None if the items have to go as one value."""
    if ITEMS not in values or (size := scans[ITEMS].findings.size) < LARGE or _share_with_other_names(values):
        return None
    counts, buffers = [], list[Later]()
    room = 2 * size + 4096 * len(values[ITEMS])
    for item in values[ITEMS]:
        of_item = parcel.dump(
            {ITEMS: item}, stream := io.BytesIO(), functools.partial(Pickler, generators=generators), LARGE
        )
        of_item.insert(0, Later(stream.tell(), stream.getbuffer))
        # Items that all hold one large object would each have a copy of it.
        if (room := room - sum(buffer.size for buffer in of_item)) < 0:
            return None
        counts.append(len(of_item))
        buffers += of_item
    return [0, *itertools.accumulate(counts)], buffers


def _share_with_other_names(values: Mapping[str, Any]) -> bool:
    """An item that is also a part of another name has to stay that very object."""
    scans = {name: scan.scan(value, list_objects=True) for name, value in values.items()}
    own = {address for address, reference in scans.pop(ITEMS).objects.items() if reference() is not None}
    return any(
        found.objects[address]() is not None for found in scans.values() for address in own & found.objects.keys()
    )
