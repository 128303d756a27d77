"""The store of code that runs outside a distributed cell."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from .. import _core
from .cell_format import RunNotes, WorkNotes


def running_shell() -> Any:
    """IPython's shell, or None, without importing IPython."""
    return getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()


def configured(folder: str | os.PathLike[str] | None = None) -> _core.JobStore:
    """That folder, or else the store of `%distributed config`, or else the usual one."""
    if folder is None:
        magics = getattr(running_shell(), "_xeus_distributed", None)
        folder = "" if magics is None else magics.state.session.default_store()
    return _core.JobStore(_core.Environment(dict(os.environb)), os.path.expanduser(folder))


def runs_with_notes(store: _core.JobStore) -> Iterator[tuple[_core.Job, RunNotes]]:
    for name in store.names():
        # A run may be damaged, or have just been deleted.
        with contextlib.suppress(_core.Refusal, ValueError):
            job = store.open(name)
            if (notes := json.loads(job.notes() or "{}").get("run")) is not None:
                yield job, notes


def resumable_runs(store: _core.JobStore) -> Iterator[tuple[_core.Job, WorkNotes]]:
    """The runs of cells with `resume=on`."""
    return ((job, notes["resume"]) for job, notes in runs_with_notes(store) if "resume" in notes)


def wait_for_saves(folder: _core.SaveFolder) -> None:
    """Returns once no rank is saving into the folder."""
    while folder.is_being_written():
        time.sleep(0.05)


def unfetched_nodes(job: _core.Job) -> list[str]:
    fetched = job.words_in("fetched")
    return [node for node in job.words_in("nodes") if node not in fetched]
