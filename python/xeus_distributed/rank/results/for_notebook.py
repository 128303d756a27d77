"""Hands a node's saves of some run to the notebook, which runs this as a cell for `%distributed recover`."""

from __future__ import annotations

import json
import os
from types import SimpleNamespace

from ... import _core
from ...common.cell_format import SAVE_FIELDS, RunPlace
from ...common.stores import wait_for_saves
from ...transfer import parcel
from .. import link
from .run_folder import stores_for


def hand_over_saves(place_as_text: str) -> None:
    place: RunPlace = json.loads(place_as_text)
    run_id = place["notes"]["id"]
    found = (store.find(name) for store in stores_for(place) for name in (run_id, place["name"]))
    if (run := next((one for one in found if one is not None and run_id in one.notes()), None)) is None:
        return
    folder = _core.SaveFolder(run)
    wait_for_saves(folder)
    saves = [one for one in folder.list() if not one.damage]
    final = {(one.attempt, one.task, one.member) for one in saves if one.reason == "failed" and not one.is_mid_step}
    # An autosave is worth its transfer only if a later save may turn out to be of no use.
    saves = [
        one for one in saves if not one.round or one.is_sharded or (one.attempt, one.task, one.member) not in final
    ]
    blobs = [folder.blobs_of(one) for one in saves]
    unique = list(dict.fromkeys(name for names in blobs for name in names))
    records = [{field: getattr(one, field) for field in SAVE_FIELDS} for one in saves]
    cell = link.cell().number
    link.hand_over(cell, parcel.write({}, {"saves": records, "blobs": blobs, "order": unique}), is_save=True)
    for name in unique:
        # The store's own path leads through a descriptor of this process, and it is the agent that opens the file.
        link.hand_over(cell, SimpleNamespace(path=os.path.realpath(folder.path_of(name))), is_save=True)
    if link.wait_until_parcels_are_taken():
        run.mark_collected()
