"""Takes out of the notebook's files, before a cell starts, what an unbroken run would not find in them."""

from __future__ import annotations

import json
import os

from ... import _core
from ...common import stores
from ...common.cell_format import RunPlace
from ...resuming import file_history, undoing
from .earlier_work import EarlierWork


def undo_lost_runs(
    cell: str,
    found: list[EarlierWork],
    earlier: EarlierWork | None,
    options: _core.Options,
    place: RunPlace,
    session_began_at: float,
) -> None:
    """Undoes the cell's runs that left no point, after what later cells have made of its partial results."""
    after_partial = _runs_after_partial_results(options, place)
    lost = [run for run, of_cell in after_partial if of_cell == cell]
    for work in found:
        if work.notes["cell"] == cell and not (work.has_points or work.is_finished):
            lost += (run for run in work.runs if _can_be_undone(run, place))
    lost = sorted(filter(file_history.has_files_to_undo, lost), key=_core.Job.started_at, reverse=True)
    unfinished = lost + ([] if earlier is None or earlier.is_finished else earlier.runs)
    if unfinished and after_partial:
        history = file_history.FileHistory(unfinished, os.getcwd())
        for run, of_cell in after_partial:
            if of_cell != cell and run.started_at() > history.began_at:
                undoing.undo_later_changes(run, history)
    for run in lost:
        # A logger that a split cell has used in this kernel does not make its folder again.
        undoing.undo_run(run, keeps_folders=bool(options.split) and run.started_at() >= session_began_at)


def _can_be_undone(run: _core.Job, place: RunPlace) -> bool:
    is_here = json.loads(run.notes())["run"]["folder"] == place["notes"]["folder"]
    return is_here and not (run.is_read_only() or run.is_running())


def _runs_after_partial_results(options: _core.Options, place: RunPlace) -> list[tuple[_core.Job, str]]:
    """Each with its cell, the latest first."""
    runs = stores.runs_with_notes(stores.configured(options.store))
    found = [(run, notes["after_partial"]) for run, notes in runs if "after_partial" in notes]
    found = [(run, cell) for run, cell in found if _can_be_undone(run, place)]
    return sorted(found, key=lambda pair: pair[0].started_at(), reverse=True)


def hold_back_later_work(
    finished: EarlierWork, everything: list[EarlierWork], options: _core.Options, place: RunPlace
) -> None:
    later = [([run], False) for run, _ in _runs_after_partial_results(options, place)]
    later += (
        (work.runs, work.is_finished) for work in everything if work.notes["began_at"] > finished.notes["began_at"]
    )
    history, sessions = file_history.FileHistory(finished.runs, os.getcwd()), _sessions_of(finished.runs)
    for runs, is_finished in sorted(later, key=lambda work: work[0][-1].started_at(), reverse=True):
        can_go_back = all(_can_be_undone(run, place) for run in runs) and any(map(file_history.has_files_to_undo, runs))
        if can_go_back and finished.notes["began_at"] < runs[-1].started_at():
            undoing.hold_back(runs, history, is_finished, not sessions.isdisjoint(_sessions_of(runs)))


def _sessions_of(runs: list[_core.Job]) -> set[float]:
    notes = (json.loads(run.notes())["run"] for run in runs)
    return {of_run["resume"]["session"] for of_run in notes if "resume" in of_run}
