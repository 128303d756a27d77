"""A rank's way into its run's folder, which needs no kernel, supervisor or peer."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from ... import _core
from ...common import place
from ...common.cell_format import RunPlace, notes_as_text
from ...node import node_paths
from ...transfer import parcel
from .. import link, messages


def stores_for(run: RunPlace) -> list[_core.JobStore]:
    """The stores that may take the run's saves, the best first."""
    stores = []
    with contextlib.suppress(_core.Refusal):
        if run["store"]:
            above = {b"XDG_STATE_HOME": os.fsencode(os.path.dirname(run["store"]))}
            notebooks = _core.JobStore(_core.Environment(above), "" if run["is_default_store"] else run["store"])
            # Another machine uses the notebook's default store only if it shares that disk.
            if not (node_paths.is_on_other_machine() and run["is_default_store"]) or notebooks.find(run["name"]):
                stores.append(notebooks)
    with contextlib.suppress(_core.Refusal):
        if node_paths.is_on_other_machine():
            stores.append(_core.JobStore(_core.Environment(dict(os.environb)), ""))
    return stores


class RunFolder:
    def __init__(self, order: messages.RunCell, run: RunPlace) -> None:
        self._order, self._run = order, run
        self.attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        self._task = (place.rank, 0) if order.trial is None else (order.trial, place.rank)

    @functools.cached_property
    def _opened(self) -> tuple[_core.JobStore, _core.Job]:
        notes = self._run["notes"]
        problem = _core.Refusal("there is no store; give store= a folder")
        for store in stores_for(self._run):
            try:
                text = notes_as_text(notes, self._order.source.decode())
                return store, _core.folder_of_run(store, self._run["name"], notes["id"], text)
            except _core.Refusal as error:
                problem = error
        raise problem

    def free_space(self) -> tuple[str, int] | None:
        """The store's folder and the bytes that it still takes. Asking creates nothing."""
        with contextlib.suppress(_core.Refusal, IndexError):
            store = stores_for(self._run)[0]
            return store.folder, store.free_space()
        return None

    def path(self) -> str:
        return os.path.realpath(self._opened[1].folder)

    def new_writer(self) -> _core.SaveWriter:
        return _core.SaveWriter(self._opened[1])

    def new_save(self, reason: str, seconds: float) -> _core.Save:
        save = _core.Save()
        save.reason, save.seconds, save.attempt, save.ranks = reason, seconds, self.attempt, place.world_size
        save.task, save.member = self._task
        return save

    def announce(self, save: _core.Save, file: str, header: dict[str, Any]) -> None:
        """Hands over a parcel with no values, which tells the notebook what the save holds and where it is."""
        told = {
            name: header[name] for name in ("wanted", "linked", "problems", "state_dicts", "paths") if name in header
        }
        told |= {"reason": save.reason, "stored": file, "index": save.index, "step": save.step}
        is_results = save.reason == "results" and bool(save.names)
        link.hand_over(self._order.cell, parcel.write({}, told), is_save=not is_results)

    def drop_own(self, is_unwanted: Callable[[_core.Save], bool]) -> None:
        saves = _core.SaveFolder(self._opened[1])
        own = (one for one in saves.list() if not one.damage and (one.task, one.member) == self._task)
        saves.drop(list(filter(is_unwanted, own)))

    def drop_autosaves(self, before_round: int) -> None:
        self.drop_own(lambda one: one.attempt == self.attempt and 0 < one.round < before_round)

    def drop_short_attempts(self) -> None:
        """Of the attempts before this one only the longest stays, or many restarts would fill the disk."""
        earlier = [
            one for one in _core.SaveFolder(self._opened[1]).list() if one.attempt < self.attempt and not one.damage
        ]
        if earlier:
            longest = max(earlier, key=lambda one: one.seconds).attempt
            self.drop_own(lambda one: one.attempt not in (longest, self.attempt - 1, self.attempt))

    def keep_within_budget(self) -> None:
        """The notebook looks after its own store, and nobody else after a node's."""
        if node_paths.is_on_other_machine() and place.local_rank == 0:
            _core.keep_within_budget(self._opened[0])
