"""One run as `%distributed recover` sees it."""

from __future__ import annotations

import contextlib
import json
import os
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ... import _core
from ...common.cell_format import RunNotes
from ...common.stores import unfetched_nodes
from ...transfer.parcel import Parcel
from ...transfer.stored_parcel import DamagedSave, StoredParcel
from .contents import Contents

_SMALL_FILE = 1 << 20


def notes_of(job: _core.Job) -> RunNotes:
    """A stored run's notes. A job of the first format stored none, so they are made from its options."""
    stored = json.loads(job.notes() or "{}")
    if "run" in stored:
        return stored["run"]
    options = job.options()
    return {
        "id": job.name,
        "folder": "",
        "label": "",
        "options": {},
        "inputs": {},
        "gather": options.gather,
        "pull": options.pull,
        "trials": len(job.tasks()) if options.each else 0,
    }


@dataclass
class LoadedEntry:
    """An entry's values. They are kept, so that names which are recovered one by one stay linked."""

    parcel: Parcel
    values: dict[str, Any] = field(default_factory=dict)
    bound: set[str] = field(default_factory=set)
    """The names whose values the notebook has had, and may have changed."""


class Held(NamedTuple):
    """What this kernel has of a run, which the run's folder does not show."""

    in_memory: dict[str, tuple[_core.Entry, Parcel | None]]
    bound_tasks: set[int]


class KeptRun:
    """One run's entries, in its folder and in this kernel's memory, and what this kernel has done with them."""

    def __init__(self, notes: RunNotes, job: _core.Job | None, label: str = "", started_at: float = 0) -> None:
        self.notes, self.job, self.started_at = notes, job, started_at or time.time()
        self.label = label or (f"the {'job' if job.is_background() else 'run'} '{job.name}'" if job else "")
        self.in_memory: dict[str, tuple[_core.Entry, Parcel | None]] = {}
        """By id. An entry has no parcel here if it is on another machine, or has been bound."""
        self.bound: dict[str, Any] = {}
        """What this kernel has bound of the run's results."""
        self.trained: set[str] = set()
        """The names that the run's results were trained under."""
        self.bound_tasks: set[int] = set()
        self.task_count = notes["trials"]
        self.last_attempt = 0
        self.discarded: set[str] = set()
        self.loaded: dict[str, LoadedEntry] = {}

    def contents(self) -> Contents:
        stored = self.stored()
        on_disk = {entry.id for entry in stored if entry.place != _core.Place.ELSEWHERE}
        held = [entry for entry, parcel in self.in_memory.values() if parcel is not None or entry.id not in on_disk]
        entries = [*held, *stored]
        return Contents(entries, {entry.id for entry in entries if self.has_bound(entry)}, self.discarded)

    def has_bound(self, entry: _core.Entry) -> bool:
        return entry.kind == _core.Kind.RESULTS and entry.task in self.bound_tasks

    def stored(self) -> list[_core.Entry]:
        if self.job is None or self.job.was_deleted():
            return []
        return [self._completed_from_header(entry) for entry in _core.SaveFolder(self.job).list()]

    def _completed_from_header(self, entry: _core.Entry) -> _core.Entry:
        """Only its header tells what a parcel of format 1 or 2 holds. Checking a large one would take long."""
        if entry.place != _core.Place.OWN_FILE or entry.kind == _core.Kind.BATCHES or self.job is None:
            return entry
        # Damage is reported later, if the user recovers from this file.
        with contextlib.suppress(OSError, DamagedSave):
            if os.path.getsize(os.path.join(self.job.folder, entry.file)) < _SMALL_FILE:
                header = self.open(entry).header
                entry.names = [] if header.index_of_save else header.wanted + header.linked
                entry.step, entry.is_sharded = header.step or entry.step, bool(header.shards)
                if header.reason == "replaced":
                    entry.kind = _core.Kind.REPLACED
        return entry

    def can_open(self, entry: _core.Entry) -> bool:
        if entry.place == _core.Place.MEMORY:
            return self.in_memory[entry.id][1] is not None
        return entry.place != _core.Place.ELSEWHERE

    def open(self, entry: _core.Entry) -> Parcel:
        """The entry's parcel. Raises `DamagedSave` if it cannot be read."""
        if entry.place == _core.Place.MEMORY and (parcel := self.in_memory[entry.id][1]) is not None:
            return parcel
        assert self.job is not None
        folder = _core.SaveFolder(self.job)
        if entry.place == _core.Place.BLOBS:
            return StoredParcel(folder, entry.index)
        try:
            return Parcel(folder.load_parcel(entry.file))
        except _core.Refusal as error:
            raise DamagedSave(str(error)) from None

    def is_list(self, name: str) -> bool:
        return name in self.notes["gather"] or self.notes["trials"] > 0

    def lacks_anything(self, names: list[str]) -> bool:
        """Whether another machine may have a save that is needed for those names, or for any."""
        contents = self.contents()
        named = [entry for entry in contents.entries if entry.names and not self.has_bound(entry)]
        told_of = [entry for entry in named if entry.place == _core.Place.ELSEWHERE]
        told_of = [entry for entry in told_of if not names or set(names) & set(entry.names)]
        whole = [entry for entry in named if self.can_open(entry) and not (entry.round or entry.is_mid_step)]
        if not whole:
            return bool(told_of) or (self.job is not None and self.job.state() != "done")
        if any(entry.is_sharded or any(map(self.is_list, entry.names)) for entry in whole):
            expected = (self.notes["trials"] or 1) * max(entry.ranks for entry in whole)
            return len({(entry.task, entry.member) for entry in whole}) < expected or bool(told_of)
        for name in {name for entry in told_of for name in entry.names}:
            ways = contents.ways(name)
            here = next((way for way in ways if self.can_open(way.entry)), None)
            if ways and (here is None or here.entry.step < ways[0].entry.step or here.other_parts):
                return True
        return False

    def unload(self, entry_id: str) -> None:
        """Makes the next load give what was saved, whatever the notebook has done to an earlier one."""
        del self.loaded[entry_id]
        # Large values are views of the parcel in memory, so writing to them changed it. The stored file is intact.
        if entry_id in self.in_memory and any(entry.id == entry_id for entry in self.stored()):
            del self.in_memory[entry_id]

    def free_memory(self) -> None:
        self.loaded = {}
        if not self.notes["trials"]:
            self.bound = {}

    def note_bound(self, names: dict[str, list[str]]) -> None:
        """Records the bound names of each entry, by its id. The store may then drop those entries for room."""
        if names and self.job is not None and not self.job.was_deleted():
            _core.SaveFolder(self.job).note_bound(names)

    def unfetched_nodes(self) -> list[str]:
        return unfetched_nodes(self.job) if self.job else []
