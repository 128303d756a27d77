"""Hands over the `pull=` and `gather=` names of a cell that has succeeded."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

from ... import _core
from ...common import notices, place
from ...common.cell_format import Description
from ...node import node_paths
from ...transfer import scan
from ...transfer.progress import ProgressLine
from ...transfer.way_back import WayBack
from .. import frameworks, gpu_work, link, messages
from .packing import Packing
from .run_folder import RunFolder, new_entry

_LARGE_SHARDS = 16 << 20
_SHARDING_MODULES = ("deepspeed", *(f"torch.distributed.{name}" for name in ("tensor", "_tensor", "fsdp", "optim")))


def hand_over(
    order: messages.RunCell, cell: Description, values: Mapping[str, Any], entry: _core.Entry, folder: RunFolder | None
) -> bool:
    """Returns whether this rank owed any names. Other ranks hand over their parts of what is sharded.

    `entry` says when the results were made, and is filled in with what they are.
    """
    names = (cell["gather"] if order.owes_gathered else []) + (cell["pull"] if order.owes_pulled else [])
    for name in names:
        if name not in values:
            nearest = _core.nearest(name, [other for other in values if not other.startswith("__")])
            raise scan.TransferError(
                f"cannot bring back `{name}`: this rank has no such name (the nearest is `{nearest}`)"
            )
    if names:
        try:
            packing = _choose(values, names, cell)
            _describe(entry, packing, cell)
            _write(order, packing, entry, folder)
        except scan.TransferError as error:
            raise scan.TransferError(f"cannot bring back {error}") from None
        except _core.Refusal as error:
            raise scan.TransferError(f"cannot bring back {notices.quoted(names)}: {error}") from None
    others = [name for name in cell["pull"] + cell["gather"] if name not in names and name in values]
    if others and _may_have_shards():
        of_others = None
        with contextlib.suppress(scan.TransferError), notices.discarded():
            of_others = _choose(values, others, cell)
        if of_others is not None and of_others.is_sharded:
            shards = new_entry(_core.Kind.RESULTS, order.trial)
            shards.step, shards.is_sharded = entry.step, True
            _write(order, of_others, shards, folder)
    return bool(names)


def _may_have_shards() -> bool:
    collectives = frameworks.loaded_collectives()
    has_met_peers = place.world_size > 1 and collectives is not None and collectives.has_started()
    return has_met_peers and not sys.modules.keys().isdisjoint(_SHARDING_MODULES)


def _choose(values: Mapping[str, Any], names: list[str], cell: Description) -> Packing:
    packing = Packing(values, cell, WayBack(carries_classes=True, outlives_notebook=cell["kind"] != "ordinary"))
    packing.way_back.has_lost_gpu = bool(gpu_work.failure())
    try:
        packing.choose(names, cell["linked"])
    except scan.TransferError:
        # The notebook has its own classes, so one that a rank has spoilt need not keep the results from it.
        packing.way_back.carries_classes = packing.way_back.outlives_notebook
        packing.forget_scans()
        for name in names:
            for remark in packing.leave_out_process_parts(name):
                notices.say(remark)
        packing.choose(names, cell["linked"])
    if not packing.way_back.outlives_notebook:
        packing.leave_to_notebook_what_it_has()
    return packing


def _describe(entry: _core.Entry, packing: Packing, cell: Description) -> None:
    entry.asked, entry.names = packing.header.wanted, packing.header.wanted + packing.header.linked
    entry.gathered = [name for name in entry.names if name in cell["gather"]]
    entry.trained = entry.names if entry.step else []
    entry.is_sharded = packing.is_sharded
    if packing.is_sharded:
        entry.first_weights = entry.weights = ""


def _write(order: messages.RunCell, packing: Packing, entry: _core.Entry, folder: RunFolder | None) -> None:
    """Memory is quicker, and the disk takes what would not fit there. An entry without names has only shards."""
    ways = [_through_memory]
    if folder is not None and not node_paths.is_on_other_machine():
        is_large = packing.is_sharded and packing.size > _LARGE_SHARDS
        ways = [_through_disk, _through_memory] if is_large else [_through_memory, _through_disk]
    refusals = []
    for way in ways:
        try:
            return way(order, packing, entry, folder)
        except (_core.Refusal, MemoryError) as error:
            refusals.append(str(error))
    raise _core.Refusal("; and ".join(refusals))


def _through_memory(order: messages.RunCell, packing: Packing, entry: _core.Entry, folder: RunFolder | None) -> None:
    with contextlib.closing(ProgressLine("bringing back", lambda text: sys.stderr.write(f"\r{text or ' '}\r"))) as line:
        link.hand_over(order.cell, packing.to_memory(entry, line, only_shards=not entry.names), entry)


def _through_disk(order: messages.RunCell, packing: Packing, entry: _core.Entry, folder: RunFolder | None) -> None:
    assert folder is not None
    with contextlib.closing(folder.new_writer()) as writer:
        entry.place = _core.Place.BLOBS
        entry.index = packing.to_disk(lambda data: writer.put(data, _ignore_progress), only_shards=not entry.names)
        writer.commit(entry, _ignore_progress)
    folder.announce(order.cell, entry)


def _ignore_progress() -> None:
    pass
