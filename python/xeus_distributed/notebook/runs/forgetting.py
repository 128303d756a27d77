"""`forget --done`."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ... import _core
from ..results.kept_run import Held
from . import summary


def forget_done(store: _core.JobStore, held: Mapping[str, Held]) -> str:
    """Deletes every run that has ended with nothing to recover or resume, and returns the line that says so."""
    runs = summary.of_store(store, held)
    spare = [run for run in runs if not run.left and run.state != "running" and not _is_being_saved(store, run.name)]
    for run in spare:
        store.forget(os.fsencode(run.name))
    freed = _core.format_bytes(sum(run.size for run in spare))
    rest = " The others run, or hold something that only `forget NAME` deletes." if len(spare) < len(runs) else ""
    return f"Forgot {len(spare):,} of {len(runs):,} runs, which frees {freed}.{rest}"


def _is_being_saved(store: _core.JobStore, name: str) -> bool:
    """The ranks of a lost kernel go on saving."""
    return _core.SaveFolder(store.open(os.fsencode(name))).is_being_written()
