"""What a cell's ranks handed over, from the cell's end until it has been bound."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from ... import _core
from ...transfer.parcel import Parcel
from ...transfer.stored_parcel import StoredParcel
from .kept_run import KeptRun

_WORTH_FREEING = 16 << 20


@dataclass(eq=False)
class Unbound:
    """A cell's outcome with its run, so that what is not bound can be left to `recover`."""

    outcome: _core.Outcome
    options: _core.Options
    run: KeptRun
    store: _core.JobStore | None = None
    """Where the run gets a folder if it needs one after all. None if its results are stored already, or cannot be."""
    notes: str = ""
    """What that folder is described with."""
    is_from_store: bool = False
    """Whether `attach` read the outcome. A stored one does not number its attempts as entries do, so theirs count."""

    def results(self) -> dict[int, Parcel]:
        """The last attempt's results, by task."""
        last = [returned for returned in self.outcome.parcels if returned.attempt == self.outcome.last_attempt]
        parcels = [(returned, self._opened(Parcel(returned.data))) for returned in last]
        sharded = [(returned.task, parcel) for returned, parcel in parcels if parcel.header.shards]
        results = {returned.task: parcel for returned, parcel in parcels if not returned.is_save}
        if sharded:
            for task, parcel in results.items():
                parcel.siblings = [shard for its_task, shard in sharded if its_task == task or not self.options.each]
        return results

    def _opened(self, parcel: Parcel) -> Parcel:
        """The parcel, or the stored one that it points to if the results did not fit in memory."""
        header = parcel.header
        index = header.index_of_save if header.reason == "results" else ""
        if header.entry and (entry := _core.Entry.from_text(header.entry)).kind == _core.Kind.RESULTS:
            index = entry.index
        return StoredParcel(_core.SaveFolder(self.run.job), index) if index and self.run.job is not None else parcel

    def profiles(self) -> list[tuple[int, Parcel]]:
        """The last attempt's profiles, each with its task."""
        last = self.outcome.last_attempt
        saves = (
            (returned.task, Parcel(returned.data))
            for returned in self.outcome.parcels
            if returned.is_save and returned.attempt == last
        )
        return [(task, parcel) for task, parcel in saves if parcel.names == ["trace"] and not parcel.header.wanted]

    def keep_the_rest(self) -> None:
        """Hands the entries that were not bound to the run, on the disk if possible, and marks the bound ones."""
        run = self.run
        parcels = ((returned.data, Parcel(returned.data)) for returned in self.outcome.parcels)
        # A parcel of format 1 or 2 has no entry, and is among the run's files.
        handed_over = [
            (_core.Entry.from_text(parcel.header.entry), data, parcel)
            for data, parcel in parcels
            if parcel.header.entry
        ]
        run.in_memory = {}
        run.trained = {name for entry, _, _ in handed_over if run.has_bound(entry) for name in entry.trained}
        if self.is_from_store:
            run.last_attempt = max((entry.attempt for entry, _, _ in handed_over), default=0)
        else:
            run.last_attempt = self.outcome.last_attempt
        is_bound = self.outcome.error is None and bool(run.bound)
        has_other_parts = len({entry.weights for entry, _, _ in handed_over} - {""}) > 1 and not self.options.each
        stored = run.stored()
        on_disk = {entry.id for entry in stored}
        for entry, data, parcel in handed_over:
            is_spent = run.has_bound(entry) or (is_bound and (not entry.names or entry.attempt < run.last_attempt))
            if entry.kind == _core.Kind.PROFILE or (is_spent and not has_other_parts):
                continue
            is_here = entry.place == _core.Place.MEMORY
            is_stored = is_here and (entry.id in on_disk or self._store(entry, data))
            is_freed = is_stored and (is_spent or memoryview(data).nbytes > _WORTH_FREEING)
            run.in_memory[entry.id] = entry, parcel if is_here and not is_freed else None
        bound = (entry for entry in (*stored, *(entry for entry, _, _ in handed_over)) if run.has_bound(entry))
        run.note_bound({entry.id: entry.names for entry in bound if not entry.bound})

    def _store(self, entry: _core.Entry, data: _core.Mapping) -> bool:
        if self.store is None:
            return False
        with contextlib.suppress(_core.Refusal):
            if self.run.job is None:
                self.run.job = _core.folder_of_run(self.store, self.run.notes["id"], self.run.notes["id"], self.notes)
                self.run.job.save_ending(self.outcome)
            _core.make_room(self.store, self.run.job, entry, memoryview(data).nbytes)
            _core.SaveFolder(self.run.job).store(entry, data)
            return True
        return False
