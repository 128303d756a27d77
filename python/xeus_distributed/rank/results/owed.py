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
from .run_folder import RunFolder

_LARGE_SHARDS = 16 << 20


def hand_over(order: messages.RunCell, cell: Description, values: Mapping[str, Any], folder: RunFolder | None) -> bool:
    """Returns whether this rank owed any names. Other ranks hand over their parts of what is sharded."""
    names = (cell["gather"] if order.owes_gathered else []) + (cell["pull"] if order.owes_pulled else [])
    for name in (name for name in names if name not in values):
        close = _core.nearest(name, [other for other in values if not other.startswith("__")])
        raise scan.TransferError(f"cannot bring back `{name}`: this rank has no such name (the nearest is `{close}`)")
    if names:
        try:
            _write(order, _choose(values, names, cell), folder, only_shards=False)
        except scan.TransferError as error:
            raise scan.TransferError(f"cannot bring back {error}") from None
        except _core.Refusal as error:
            raise scan.TransferError(f"cannot bring back {notices.quoted(names)}: {error}") from None
    others = [name for name in cell["pull"] + cell["gather"] if name not in names and name in values]
    if others and _may_have_shards():
        packing = None
        with contextlib.suppress(scan.TransferError), notices.sent_to(id):
            packing = _choose(values, others, cell)
        if packing is not None and packing.is_sharded:
            _write(order, packing, folder, only_shards=True)
    return bool(names)


def _may_have_shards() -> bool:
    collectives = frameworks.loaded_collectives()
    has_met_peers = place.world_size > 1 and collectives is not None and collectives.has_started()
    return has_met_peers and not sys.modules.keys().isdisjoint(
        ("torch.distributed.tensor", "torch.distributed._tensor")
    )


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
            packing.leave_out_process_parts(name)
        packing.choose(names, cell["linked"])
    if not packing.way_back.outlives_notebook:
        packing.leave_to_notebook_what_it_has()
    return packing


def _write(order: messages.RunCell, packing: Packing, folder: RunFolder | None, only_shards: bool) -> None:
    """Memory is quicker, and the disk takes what would not fit there beside the ranks' own copies."""
    packing.header["reason"] = "shards" if only_shards else "results"
    ways = [_through_memory]
    if folder is not None and not node_paths.is_on_other_machine():
        is_large = packing.is_sharded and packing.size > _LARGE_SHARDS
        ways = [_through_disk, _through_memory] if is_large else [_through_memory, _through_disk]
    refusals = []
    for way in ways:
        try:
            return way(order, packing, folder, only_shards)
        except (_core.Refusal, MemoryError) as error:
            refusals.append(str(error))
    raise _core.Refusal("; and ".join(refusals))


def _through_memory(order: messages.RunCell, packing: Packing, folder: RunFolder | None, only_shards: bool) -> None:
    with contextlib.closing(ProgressLine("bringing back", lambda text: sys.stderr.write(f"\r{text or ' '}\r"))) as line:
        link.hand_over(order.cell, packing.to_memory(line, only_shards), is_save=only_shards)


def _through_disk(order: messages.RunCell, packing: Packing, folder: RunFolder | None, only_shards: bool) -> None:
    assert folder is not None
    save = folder.new_save("results", 0)
    save.is_asked, save.is_sharded = True, packing.is_sharded
    save.names = [] if only_shards else packing.header["wanted"] + packing.header["linked"]
    with contextlib.closing(folder.new_writer()) as writer:
        save.index = packing.to_disk(lambda data: writer.put(data, _nothing), only_shards)
        folder.announce(save, writer.commit(save, _nothing), {} if only_shards else packing.header)


def _nothing() -> None:
    pass
