"""`xeus_distributed.runs()`: the runs that the store keeps."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
from pathlib import Path

from . import _core, record
from .common import stores
from .notebook.results.kept_run import KeptRun, notes_of
from .points import Points


class StoredRun:
    """A run of any kernel. It has what `last_run()` has, and reads each part from the store when that is first used."""

    def __init__(self, job: _core.Job) -> None:
        self._job, self._notes = job, notes_of(job)
        self.name = job.name
        self.started = datetime.datetime.fromtimestamp(job.started_at())
        self.cell: str = self._notes.get("text", "")
        self.options = self._notes["options"]
        """Each option's value as text, defaults from `%distributed config` included."""
        self.inputs = self._notes["inputs"] | self._notes.get("settings", {})
        """The small values that the cell read, and fields such as `CFG.lr`, as text."""

    def __repr__(self) -> str:
        return f"<run {self.name}: {self.state}>"

    @property
    def state(self) -> str:
        """One of running, done, failed, stopped and lost."""
        return self._job.state()

    @property
    def recoverable(self) -> list[str]:
        return KeptRun(self._notes, self._job).contents().names()

    @functools.cached_property
    def log_dir(self) -> Path:
        """Holds `rank-N.stdout` and `rank-N.stderr`."""
        return Path(self._job.write_logs())

    @functools.cached_property
    def ranks(self) -> list[record.Rank]:
        return record.ranks_of(self._job.tasks())

    @functools.cached_property
    def metrics(self) -> Points:
        """One dict for each call of `report`, with `rank`, `step` and its numbers. In a sweep, `rank` is the trial."""
        return Points(self._job.metrics())


def in_store(folder: str | os.PathLike[str] | None) -> list[StoredRun]:
    store, runs = stores.configured(folder), []
    for name in store.names():
        # A run that cannot be read is left out. `%distributed runs` says what is wrong with it.
        with contextlib.suppress(_core.Refusal, ValueError):
            runs.append(StoredRun(store.open(name)))
    return sorted(runs, key=lambda run: run.started, reverse=True)
