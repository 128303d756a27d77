"""Takes away what earlier runs made. That includes folders, which Lightning counts to name `version_N`."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from .. import _core
from ..common import notices
from . import log_ends
from .additions import Additions
from .file_history import FileHistory, has_files_to_undo, note_undone
from .shelf import label_of

_LARGEST_PREPARATION = 1 << 20
_LARGEST_TABLE = 16 << 20


def undo_run(run: _core.Job, keeps_folders: bool) -> None:
    """For a run that no later one goes on from. Its files must not pass for those of a finished training."""
    if not has_files_to_undo(run):
        return
    history = FileHistory([run], os.getcwd())
    _undo_for_good(history, history.events)
    if not keeps_folders:
        undo_folders(history, set(history.folders))
    note_undone(run)


def undo_later_changes(run: _core.Job, earlier: FileHistory) -> None:
    """Undoes what a run has done to earlier runs' files, which are then as those left them."""
    if has_files_to_undo(run):
        history = FileHistory([run], os.getcwd())
        _undo_for_good(history, history.events.keys() & earlier.events.keys())


def hold_back(runs: list[_core.Job], earlier: FileHistory, is_finished: bool, is_of_same_notebook: bool) -> None:
    """Takes a later cell's files and rows out of the sight of the cells above it. They return when that cell runs.

    Finished work may not be run again, so it gives up only the files that it has begun anew under the earlier's names.
    """
    history, names = FileHistory(runs, os.getcwd()), []
    folders = set(map(os.path.dirname, earlier.events))
    for path in filter(os.path.isfile, history.events):
        is_made = history.has(path, "made")
        if path in earlier.events:
            if os.path.getsize(path) <= _LARGEST_TABLE and (is_made or not is_finished):
                with _others_lines_aside(history, path) as may_undo:
                    if may_undo and _take_rows_out(history, path, runs[-1]):
                        names.append(path)
        elif is_made and is_of_same_notebook and not is_finished and os.path.dirname(path) in folders:
            is_others = history.has_outside_writer(path) or history.has_changed_since(path)
            if not is_others and history.undo(path):
                names.append(path)
    if names:
        notices.say(
            f"resume=on: what the later run {runs[-1].name} wrote to {os.path.relpath(names[0])}"
            f"{f' and {len(names) - 1} more files' if names[1:] else ''} waits in .superseded until its cell runs"
        )


def _take_rows_out(history: FileHistory, path: str, run: _core.Job) -> bool:
    first, size = history.events[path][0], os.path.getsize(path)
    if not history.undo(path):
        return False
    if os.path.exists(path) and history.is_appended_to(path):
        log_ends.note_end(run, first.name, path, os.stat(path))
    if os.path.exists(path) and os.path.getsize(path) >= size:
        return False
    # The earlier work drops the file's latest version, and the later work may never run again.
    work = json.loads(run.notes())["run"]
    label = held_back(label_of(work["resume"]["work"]) if "resume" in work else work["id"])
    history.shelf.place_of(path).replace(history.shelf.place_of(path, label))
    return True


def held_back(work: str) -> str:
    """The label, on the shelf, of a file as a later cell has left it."""
    return f"{work}-held"


def _undo_for_good(history: FileHistory, paths: Iterable[str]) -> None:
    for path in paths:
        with _others_lines_aside(history, path) as may_undo:
            if may_undo and history.undo(path):
                works = {event.original for event in history.events[path] if event.original}
                history.shelf.drop(path, [*works, *map(held_back, works)])


@contextlib.contextmanager
def _others_lines_aside(history: FileHistory, path: str) -> Iterator[bool]:
    """Gives whether the file is then the runs' to undo."""
    additions, is_shared = Additions(history.shelf, "undone"), history.has_outside_writer(path)
    # Others' lines would lose their header with a log that the runs have begun.
    if not (is_shared or history.is_own(path)):
        additions.take_out(history, path)
    try:
        yield not (is_shared or history.has_changed_since(path))
    finally:
        additions.put_in(path)
        additions.drop(path)


def undo_folders(history: FileHistory, folders: set[str]) -> set[str]:
    """For when the training's files have been put aside. Returns the other files that went aside with a folder.

    A folder that the first lines made goes whole or stays whole, since its existence may tell them to skip a download.
    """
    aside, gone = set[str](), folders - history.prepared
    prepared = folders & history.prepared
    for folder in (folder for folder in prepared if os.path.dirname(folder) not in prepared):
        # Another rank may be taking the same folder away.
        with contextlib.suppress(OSError):
            if (files := _files_to_put_aside(history, folder)) is not None:
                gone.update(inner for inner in prepared if Path(inner).is_relative_to(folder))
                aside.update(files)
                for path in files:
                    history.shelf.put(path)
    for folder in sorted(gone, reverse=True):
        # Only an empty folder goes.
        with contextlib.suppress(OSError):
            os.rmdir(folder)
    return aside


def _files_to_put_aside(history: FileHistory, folder: str) -> list[str] | None:
    """None unless the training wrote to the folder, and all else in it is little and from the cell's first lines."""
    if not any(path.startswith(folder + os.sep) and history.has(path, "made") for path in history.events):
        return None
    files = []
    for parent, _, names in os.walk(folder):
        files += (paths := [os.path.join(parent, name) for name in names])
        is_known = parent in history.folders and history.prepared.issuperset(paths)
        if not is_known or any(map(history.has_changed_since, paths)):
            return None
    return files if sum(map(os.path.getsize, files)) <= _LARGEST_PREPARATION else None


def clear_away_again(
    times: Mapping[str, int],
    first_times: Mapping[str, int],
    history: FileHistory,
    others_that_touched: Callable[[str], list[FileHistory]],
) -> None:
    """Deletes the files that skipped turns deleted at those times, and that another rank or cell has brought back."""
    for top, cleared_at_ns in times.items():
        inside = [os.path.join(parent, name) for parent, _, names in os.walk(top) for name in names]
        for path in inside or filter(os.path.isfile, [top]):
            # Another rank may be deleting the same file.
            with contextlib.suppress(OSError):
                others = [other for other in others_that_touched(path) if path in other.events]
                written_at_ns = first_times.get(path) or os.stat(path).st_mtime_ns
                is_old = written_at_ns <= cleared_at_ns and bool(others or path in history.events)
                if is_old or any(other.began_at < history.began_at and other.has_left(path) for other in others):
                    os.remove(path)
                    if inside:
                        # Only an empty folder goes.
                        os.rmdir(os.path.dirname(path))
