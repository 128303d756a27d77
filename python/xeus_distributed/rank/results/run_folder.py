"""A rank's way into its run's folder, which needs no kernel, supervisor or peer."""

from __future__ import annotations

import contextlib
import functools
import os

from ... import _core
from ...common import place
from ...common.cell_format import RunPlace, notes_as_text
from ...node import node_paths
from ...transfer import parcel
from ...transfer.header import Header
from .. import link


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
    for store in stores:
        store.limit = run["store_limit"]
    return stores


def _attempt() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


def new_entry(kind: _core.Kind, trial: int | None) -> _core.Entry:
    entry = _core.Entry(kind)
    entry.attempt, entry.ranks, entry.is_of_trial = _attempt(), place.world_size, trial is not None
    entry.task, entry.member = (place.rank, 0) if trial is None else (trial, place.rank)
    return entry


class RunFolder:
    """The folder in the store where this rank writes its run's saves. It is made when it is first written to."""

    def __init__(self, run: RunPlace, cell_text: str, trial: int | None = None) -> None:
        self._run, self._cell_text, self._trial = run, cell_text, trial
        self.attempt, self.trial = _attempt(), trial or 0
        self._task = (place.rank, 0) if trial is None else (trial, place.rank)

    @functools.cached_property
    def _opened(self) -> tuple[_core.JobStore, _core.Job]:
        notes = self._run["notes"]
        problem = _core.Refusal("there is no store; give store= a folder")
        for store in stores_for(self._run):
            try:
                text = notes_as_text(notes, self._cell_text)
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

    def job(self) -> _core.Job:
        return self._opened[1]

    def stores(self) -> list[_core.JobStore]:
        return stores_for(self._run)

    def new_entry(self, kind: _core.Kind) -> _core.Entry:
        return new_entry(kind, self._trial)

    def new_writer(self) -> _core.SaveWriter:
        return _core.SaveWriter(self._opened[1])

    def budget(self) -> int:
        return self._opened[0].budget()

    def make_room(self, entry: _core.Entry, size: int) -> None:
        _core.make_room(*self._opened, entry, size)

    def announce(self, cell: int, entry: _core.Entry) -> None:
        """Hands over a parcel with no values, which tells the notebook of a stored entry."""
        told = _core.Entry.from_text(entry.text())
        told.place = _core.Place.ELSEWHERE
        link.hand_over(cell, parcel.write({}, Header(entry=told.text())), told)

    def drop_unneeded(self, whole_round: int = 0) -> None:
        """Every rank has its autosave of `whole_round`. Each rank deletes only its own entries."""
        saves = _core.SaveFolder(self._opened[1])
        entries = saves.list()
        kept = _core.to_keep(entries, self.attempt, whole_round)
        saves.drop(
            [
                entry
                for entry, is_kept in zip(entries, kept, strict=True)
                if not is_kept and (entry.task, entry.member) == self._task
            ]
        )

    def keep_within_budget(self) -> None:
        """Only on another machine, where nobody else would. The notebook keeps its own store within the budget."""
        if node_paths.is_on_other_machine() and place.local_rank == 0:
            _core.keep_within_budget(self._opened[0])
