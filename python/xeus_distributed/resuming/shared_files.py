"""Puts back the files that several ranks or trials write. None of those can do it while the others run."""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from .. import _core
from .additions import Additions
from .file_history import FileHistory
from .file_versions import Listed, keep_edited_version, starts_as, write_copy
from .points import Point


class _State(NamedTuple):
    """What decides how a file gets to a point's version."""

    is_log: bool
    is_finished: bool
    has_changed: bool
    may_cut: bool
    replaces_missing: bool


def put_back(runs: list[_core.Job], work: str, is_sweep: bool, is_finished: bool, replaces_missing: bool) -> None:
    """Gives each such file the latest version that any point holds, which has all that skipped code has written.

    A file of finished work that has more than that stays as it is.
    """
    history = FileHistory(runs, os.getcwd())
    logs, shared = (set(filter(test, history.events)) for test in (history.is_appended_to, history.has_many_writers))
    if not (paths := logs | shared if is_sweep else logs & shared):
        return
    latest, is_whole = _latest_versions(runs)
    additions = Additions(history.shelf, work)
    for path in paths:
        may_cut = not is_finished and is_whole and not history.has_outside_writer(path)
        if may_cut:
            additions.take_out(history, path)
        has_changed = history.has_changed_since(path)
        if path in latest:
            _to_version(path, *latest[path], _State(path in logs, is_finished, has_changed, may_cut, replaces_missing))
        elif may_cut and not has_changed:
            history.undo(path)
        if may_cut and not has_changed and os.path.exists(path):
            status = os.stat(path)
            additions.put_in(path)
            # The ranks must not take our change for somebody else's.
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def _to_version(path: str, file: Listed, point: Point, state: _State) -> None:
    if not os.path.exists(path):
        if state.replaces_missing:
            _write(path, file, point)
    elif (state.is_log or state.is_finished) and os.path.getsize(path) >= file.size:
        if state.may_cut and not state.has_changed and starts_as(path, file):
            os.truncate(path, file.size)
            os.utime(path, ns=(file.changed_at_ns, file.changed_at_ns))
    elif state.has_changed or state.may_cut:
        if state.has_changed and file.copy:
            keep_edited_version(path, file.name, point.blob(file.copy))
        _write(path, file, point)


def _latest_versions(runs: list[_core.Job]) -> tuple[dict[str, tuple[Listed, Point]], bool]:
    """By path, and whether every point could be read."""
    versions, is_whole = [], True
    for run in runs:
        for entry in _core.SaveFolder(run).list():
            is_whole &= not entry.damage
            try:
                if entry.kind == _core.Kind.RESUME_POINT:
                    point = Point(entry, run, "")
                    versions += [(file, point) for file in point.saved().files if not file.link]
            except _core.Refusal:
                is_whole = False
    versions.sort(key=lambda version: (version[0].changed_at_ns, version[0].size))
    return {os.path.abspath(file.name): (file, point) for file, point in versions}, is_whole


def _write(path: str, file: Listed, point: Point) -> None:
    # The rank that needs a damaged copy says so.
    with contextlib.suppress(_core.Refusal):
        if file.copy:
            write_copy(path, file, point.blob(file.copy))
