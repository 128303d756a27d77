"""The work that cells with `resume=on` have left in the stores."""

from __future__ import annotations

import dataclasses
import json

from ... import _core
from ...common import stores
from ...common.cell_format import RunPlace, WorkNotes


@dataclasses.dataclass
class EarlierWork:
    """The runs of one piece of work, the latest last."""

    notes: WorkNotes
    runs: list[_core.Job] = dataclasses.field(default_factory=list)
    has_points: bool = False
    has_batches: bool = False
    is_finished: bool = False

    @property
    def starts(self) -> list[float]:
        """The first run may have been deleted."""
        return [self.notes["began_at"], *(run.started_at() for run in self.runs)]

    @property
    def how_to_start_again(self) -> str:
        if any(run.is_read_only() for run in self.runs):
            return "To start from the beginning, give store= another folder"
        return f"To start from the beginning, run %distributed forget {' '.join(run.name for run in self.runs)}"


def earlier_work(options: _core.Options, place: RunPlace) -> list[EarlierWork]:
    """The latest first. The default store is every notebook's, so there only this folder's runs count."""
    folders = [options.read_only_store, options.store] if options.read_only_store else [options.store]
    runs = [
        (job, notes)
        for folder in folders
        for job, notes in stores.resumable_runs(stores.configured(folder))
        if folder or json.loads(job.notes())["run"]["folder"] == place["notes"]["folder"]
    ]
    found: dict[str, EarlierWork] = {}
    for job, notes in sorted(runs, key=lambda run: run[0].started_at()):
        earlier = found[notes["work"]] = found.pop(notes["work"], EarlierWork(notes))
        earlier.runs.append(job)
    for earlier in found.values():
        entries = [entry for run in earlier.runs for entry in _core.SaveFolder(run).list()]
        finished = {(entry.task, entry.member) for entry in entries if entry.kind == _core.Kind.FINISHED}
        expected = max(1, json.loads(earlier.runs[-1].notes())["run"]["trials"]) * max(
            (entry.ranks for entry in entries), default=1
        )
        is_elsewhere = any(map(stores.unfetched_nodes, earlier.runs)) and not any(entry.position for entry in entries)
        earlier.has_points = is_elsewhere or any(
            entry.kind in (_core.Kind.RESUME_POINT, _core.Kind.BATCHES) for entry in entries
        )
        earlier.has_batches = any(entry.kind == _core.Kind.BATCHES for entry in entries)
        earlier.is_finished = len(finished) >= expected
    return list(reversed(found.values()))
