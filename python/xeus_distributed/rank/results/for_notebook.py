"""Hands a node's saves of some run to the notebook, which runs this as a cell for `%distributed recover`."""

from __future__ import annotations

import json
import os
from types import SimpleNamespace

from ... import _core
from ...common.cell_format import RunPlace
from ...common.stores import wait_for_saves
from ...transfer import parcel
from ...transfer.header import Header
from .. import link
from .run_folder import stores_for


def hand_over_saves(place_as_text: str) -> None:
    place: RunPlace = json.loads(place_as_text)
    run_id = place["notes"]["id"]
    found = (store.find(name) for store in stores_for(place) for name in (run_id, place["name"]))
    if (run := next((job for job in found if job is not None and run_id in job.notes()), None)) is None:
        return
    folder = _core.SaveFolder(run)
    wait_for_saves(folder)
    stored = [entry for entry in folder.list() if not entry.damage and entry.place == _core.Place.BLOBS]
    whole = [entry for entry in stored if entry.kind == _core.Kind.CUT_SHORT and not entry.is_mid_step]
    final = {(entry.attempt, entry.task, entry.member) for entry in whole}
    # An autosave is worth its transfer only if a later save may turn out to be of no use.
    saves = [
        entry
        for entry in stored
        if not entry.round or entry.is_sharded or (entry.attempt, entry.task, entry.member) not in final
    ]
    blobs = {entry.text(): folder.blobs_of(entry.file) for entry in saves}
    order = list(dict.fromkeys(name for names in blobs.values() for name in names))
    cell, no_entry = link.cell().number, _core.Entry(_core.Kind.CUT_SHORT)
    link.hand_over(cell, parcel.write({"blobs": blobs, "order": order}, Header()), no_entry)
    for name in order:
        # The store's own path leads through a descriptor of this process, and it is the agent that opens the file.
        link.hand_over(cell, SimpleNamespace(path=os.path.realpath(folder.path_of(name))), no_entry)
    if link.wait_until_parcels_are_taken():
        run.mark_collected()
