"""What a cell's ranks handed over, from the cell's end until it has been bound."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from ... import _core
from ...transfer.parcel import Parcel
from ...transfer.stored_parcel import StoredParcel
from . import saved_copies
from .kept_run import KeptRun

_WORTH_FREEING = 16 << 20


@dataclass(eq=False)
class Unbound:
    outcome: _core.Outcome
    options: _core.Options
    run: KeptRun
    store: _core.JobStore | None = None
    """Where the run gets a folder if it needs one after all. None if its results are stored already, or cannot be."""
    notes: str = ""
    """What that folder is described with."""
    is_from_store: bool = False
    """A stored outcome only tells its last attempt from earlier ones, and does not count them as saves do."""

    def results(self) -> dict[int, Parcel]:
        """By task, for the last attempt."""
        last = [one for one in self.outcome.parcels if one.attempt == self.outcome.last_attempt]
        parcels = [(one, self._opened(Parcel(one.data))) for one in last]
        sharded = [(one.task, parcel) for one, parcel in parcels if parcel.header.get("shards")]
        results = {one.task: parcel for one, parcel in parcels if not one.is_save}
        for task, parcel in results.items() if sharded else ():
            parcel.siblings = [one for its_task, one in sharded if its_task == task or not self.options.each]
        return results

    def _opened(self, parcel: Parcel) -> Parcel:
        """Results that did not fit in memory came through the disk."""
        if parcel.header.get("reason") == "results" and "stored" in parcel.header and self.run.job is not None:
            return StoredParcel(_core.SaveFolder(self.run.job), parcel.header["index"])
        return parcel

    def saves(self, reason: str) -> list[tuple[int, Parcel]]:
        """The last attempt's saves that were made for `reason`, each with its task."""
        last = self.outcome.last_attempt
        saves = ((one.task, Parcel(one.data)) for one in self.outcome.parcels if one.is_save and one.attempt == last)
        return [(task, parcel) for task, parcel in saves if parcel.header["reason"] == reason]

    def keep_the_rest(self) -> list[saved_copies.Copy]:
        """Leaves to the run what has not been bound, on the disk if that takes it. Returns the copies among it."""
        outcome, run, kept = self.outcome, self.run, []
        run.in_memory = []
        run.last_attempt = 0 if self.is_from_store else outcome.last_attempt
        is_bound = outcome.error is None and bool(run.bound)
        for number, one in enumerate(outcome.parcels):
            is_last = one.attempt == outcome.last_attempt
            if (is_last and not one.is_save and one.task in run.bound_tasks) or (is_bound and not is_last):
                continue
            uncounted = saved_copies.LAST_ATTEMPT if is_last else saved_copies.EARLIER_ATTEMPT
            copy = saved_copies.of_parcel(Parcel(one.data), one.task, uncounted if self.is_from_store else one.attempt)
            copy.member, copy.seconds = one.member, one.seconds
            if copy.reason != "profile" and (copy.names or not is_bound):
                kept.append(copy)
                is_stored = copy.opener is not None and self._store(
                    one, f"{'' if is_last else 'earlier-'}{one.task}.", number
                )
                run.in_memory += [] if is_stored and memoryview(one.data).nbytes > _WORTH_FREEING else [copy]
        return kept

    def _store(self, returned: _core.Returned, label: str, number: int) -> bool:
        if self.store is None:
            return False
        label += f"saved{number}" if returned.is_save else "results"
        with contextlib.suppress(_core.Refusal):
            if self.run.job is None:
                self.run.job = _core.folder_of_run(self.store, self.run.notes["id"], self.run.notes["id"], self.notes)
                self.run.job.save_ending(self.outcome)
            if not any(file.startswith(f"parcel.{label}.") for file in self.run.job.parcels()):
                self.run.job.save_parcel(label, returned.data)
            return True
        return False
