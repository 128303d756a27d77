"""What earlier runs did to files, and how that is undone before the cell's lines run again."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from .. import _core
from . import databases, log_ends
from .file_versions import digest_if_small
from .shelf import Shelf, copy_with_time

_SHOW_LIFE_EVERY = 0.5
_LAG_OF_FILE_TIMES = 0.01
_LIST, _EARLIER_LISTS = "files", "earlier_files"
_OPENED, _CLOSED, _UNDONE = "opened", "closed", "undone"


class Event(NamedTuple):
    """A line of a run's list of files. That list also has what came after the run's last point."""

    name: str
    """The path from the notebook's folder, if the file is inside it."""
    what: Literal[
        "made",
        "overwritten",
        "deleted",
        "cleared away",
        "changed by others",
        "grew unseen",
        "made folder",
        "emptied folder",
        "prepared",
    ]
    """A run deletes what it has written itself, and clears away folders and others' files. Before its first step, it
    prepares folders and the files in them. It empties a folder that it has found by clearing it away and making it."""
    appends: bool = False
    original: str = ""
    """What tells the copy of an overwritten file from other works' copies."""
    is_partial: bool = False
    """Whether `stop_after=` had ended the training."""
    size: int = 0
    digest: int = 0
    """Both are of an overwritten file, before that. A log and a large file have no digest."""


class EventList:
    """Writes one rank's events, and shows for how long the rank has lived, so that later changes count as others'."""

    def __init__(self, job: Callable[[], _core.Job], writer: Any) -> None:
        """`job` makes the run's folder, so it is only called for the first event."""
        self._job, self._writer = job, writer
        self._is_closed = threading.Event()
        self._life: threading.Thread | None = None
        self.log_ends = log_ends.LogEnds()
        self._grown_unseen: set[str] = set()

    def add(self, event: Event) -> None:
        self._job().add_word(_LIST, json.dumps([self._writer, *event]))
        self.show_life()

    def follow_log(self, name: str, path: str) -> None:
        self.log_ends.follow(name, path)
        self.show_life()

    def show_life(self) -> None:
        if self._life is None:
            self._job().add_word(_LIST, _OPENED)
            life = threading.Thread(target=self._keep_showing_life, args=[self._job()], daemon=True)
            life.start()
            self._life = life

    def _keep_showing_life(self, job: _core.Job) -> None:
        # The run may have been deleted.
        with contextlib.suppress(OSError):
            while not self._is_closed.wait(_SHOW_LIFE_EVERY):
                self._look_at_logs()
                os.utime(os.path.join(job.folder, _LIST))

    def _look_at_logs(self) -> None:
        for name in set(self.log_ends.look(self._job())) - self._grown_unseen:
            self._grown_unseen.add(name)
            self.add(Event(name, "grew unseen"))

    def close(self) -> None:
        self._is_closed.set()
        if self._life is not None:
            # A look that came after the cell's end would take the next cell's lines for this one's.
            self._life.join()
            self._look_at_logs()
            self._job().add_word(_LIST, _CLOSED)


def is_untouched(path: str, since: float) -> bool:
    """Whether nothing has written, moved or linked the file. Its time comes from a clock that lags a little."""
    try:
        return max(os.lstat(path).st_ctime, os.stat(path).st_ctime) < since - _LAG_OF_FILE_TIMES
    except OSError:
        return False


def _has_shown_life(run: _core.Job) -> bool:
    """A run that was refused has not, so what had changed before it still counts as changed."""
    return os.path.exists(os.path.join(run.folder, _LIST))


def _last_sign_of_life(run: _core.Job) -> float:
    # The run's other files also change later, as when it is recovered from.
    own = (entry for entry in os.scandir(run.folder) if entry.name in (_LIST, "job.json", "lock", "outcome"))
    return max(entry.stat().st_mtime for entry in own)


class _Life(NamedTuple):
    """When a run was alive. One that was lost may have outlived its last sign."""

    start: float
    last_sign: float
    latest_end: float


def _life_of(run: _core.Job) -> _Life:
    last_word, last_sign = run.words_in(_LIST)[-1:], _last_sign_of_life(run)
    if last_word == [_UNDONE]:
        # Writing that word was no sign of life, and no file is the run's any more.
        return _Life(last_sign, 0, last_sign)
    was_lost = run.state() == "lost" and last_word != [_CLOSED]
    return _Life(run.started_at(), last_sign, last_sign + (3 * _SHOW_LIFE_EVERY if was_lost else 0))


class _Lists(NamedTuple):
    """The lists of some runs, joined."""

    began_at: float
    lines: list[str]


def _inherited_by(run: _core.Job) -> _Lists | None:
    for line in run.words_in(_EARLIER_LISTS):
        # The line may be torn, or another rank may be writing it.
        with contextlib.suppress(ValueError):
            return _Lists(*json.loads(line))
    return None


def _lists_of(runs: list[_core.Job]) -> _Lists:
    lists = None
    for run in sorted(runs, key=lambda run: run.started_at()):
        lists = _inherited_by(run) or lists or _Lists(run.started_at(), [])
        # A run's last line may be torn.
        lists.lines.extend(line for line in run.words_in(_LIST) if line.endswith("]"))
    return lists or _Lists(0, [])


def inherit(runs: list[_core.Job], heir: _core.Job) -> None:
    """Copies the other runs' lists into `heir`, since those runs may be deleted or left out of the next session."""
    earlier = [run for run in runs if run.name != heir.name]
    if earlier and _inherited_by(heir) is None:
        began_at, lines = _lists_of(earlier)
        # Of equal lines the last one stays, since a file's last event tells whether it is of partial results.
        heir.add_word(_EARLIER_LISTS, json.dumps([began_at, list(dict.fromkeys(reversed(lines)))[::-1]]))


class FileHistory:
    """The events of some runs, by path, and which of the files are no longer theirs to undo."""

    def __init__(self, runs: list[_core.Job], folder: str, present: _core.Job | None = None) -> None:
        """`present` is the run that asks. Changes since it began are those of its other trials or attempts."""
        earlier = [run for run in runs if present is None or run.name != present.name]
        runs = earlier if present is None else [*earlier, present]
        self.shelf = Shelf(folder)
        self.events = collections.defaultdict[str, list[Event]](list)
        self._writers = collections.defaultdict[str, list[Any]](list)
        self.cleared_away: set[str] = set()
        self.folders = collections.defaultdict[str, list[Any]](list)
        """The folders that the runs have made, each with the ranks that did."""
        self.prepared: set[str] = set()
        self.began_at, lines = _lists_of(runs)
        emptied = []
        for writer, *fields in map(json.loads, lines):
            path = os.path.join(folder, fields[0])
            if fields[1] == "cleared away":
                self.cleared_away.add(path)
            elif fields[1] == "made folder":
                self.folders[path].append(writer)
            elif fields[1] == "emptied folder":
                emptied.append((path, writer))
            elif fields[1] == "prepared":
                self.prepared.add(path)
            else:
                self.events[path].append(Event(*fields))
            if fields[1] in ("made", "overwritten") and writer not in self._writers[path]:
                self._writers[path].append(writer)
        for path, writer in emptied:
            # A later run has such a folder from its point, and takes it for one of its own.
            if others := [other for other in self.folders.pop(path, ()) if other != writer]:
                self.folders[path] = others
        self._runs, self._lives = earlier, [_life_of(run) for run in earlier if _has_shown_life(run)]
        self._alive_at = max((life.latest_end for life in self._lives), default=math.inf)
        self._alive_again_at = math.inf if present is None else present.started_at()

    def has(self, path: str, what: str) -> bool:
        return any(event.what == what for event in self.events.get(path, ()))

    def is_own(self, path: str) -> bool:
        """Whether the file did not exist before the runs."""
        return self.has(path, "made") or path in self.prepared

    def has_touched(self, path: str) -> bool:
        """Whether the runs have changed the file, or anything in the folder."""
        is_around = any(Path(other).is_relative_to(path) for other in (*self.events, *self.cleared_away))
        return is_around or self.has_cleared_away(path)

    def has_cleared_away(self, path: str) -> bool:
        return any(map(Path(path).is_relative_to, self.cleared_away))

    def of_partial_results(self) -> list[str]:
        return [path for path, events in self.events.items() if events[-1].is_partial]

    def is_appended_to(self, path: str) -> bool:
        return any(event.appends for event in self.events.get(path, ()))

    def has_changed_since(self, path: str) -> bool:
        return os.path.isfile(path) and self._alive_at < os.path.getmtime(path) < self._alive_again_at

    def may_have_changed_since(self, path: str) -> bool:
        """Also if the file's time equals the last sign of life, as when the next cell writes in the same tick."""
        return os.path.isfile(path) and self._alive_at <= os.path.getmtime(path) < self._alive_again_at

    def is_as_found(self, path: str) -> bool:
        """Whether the file has the bytes that the runs have overwritten, as when a cell above has made it again."""
        found = {(event.size, event.digest) for event in self.events.get(path, ()) if event.digest}
        return bool(found) and (os.path.getsize(path), digest_if_small(path)) in found

    def has_left(self, path: str) -> bool:
        """Whether one of the runs has written the file's present version."""
        at = os.path.getmtime(path)
        is_within = (life.start - _LAG_OF_FILE_TIMES <= at <= life.latest_end for life in self._lives)
        return path in self.events and any(is_within)

    def has_run_since(self, moment: float) -> bool:
        return any(life.last_sign > moment for life in self._lives)

    def ran_beside(self, other: FileHistory) -> bool:
        pairs = itertools.product(self._lives, other._lives)
        return any(max(one.start, two.start) < min(one.last_sign, two.last_sign) for one, two in pairs)

    def end_of_log(self, path: str) -> log_ends.End | None:
        """None unless the file still starts with what the runs have left in it."""
        events = self.events.get(path)
        return log_ends.end_as_left(self._runs, events[0].name, path) if events else None

    def is_in_order(self, path: str, others_that_touched: Callable[[str], list[FileHistory]]) -> bool:
        """Whether the file is as these runs left it, or as work that began after them did."""
        if os.path.getmtime(path) < self.began_at:
            # An earlier cell's point has put its own version back.
            return False
        return not self.has_changed_since(path) or any(
            other.began_at > self.began_at and not other.has_changed_since(path) for other in others_that_touched(path)
        )

    def has_many_writers(self, path: str) -> bool:
        return len(self._writers.get(path, ())) > 1

    def has_outside_writer(self, path: str) -> bool:
        """A log that grows unseen by one of its several writers may have grown by another."""
        return self.has(path, "changed by others") or (
            self.has(path, "grew unseen") and not self.has_many_writers(path)
        )

    def is_shared(self, path: str) -> bool:
        """Whether more than one rank, or something outside the runs, has ever written to the file."""
        return self.has_many_writers(path) or self.has_outside_writer(path)

    def others_of(self, path: str, writer: Any) -> list[Any]:
        return [other for other in self._writers.get(path, ()) if other != writer]

    def paths_of(self, writer: Any) -> list[str]:
        return [path for path, writers in self._writers.items() if writer in writers]

    def undo(self, path: str, was_made: bool = False) -> bool:
        """Leaves the file as the work found it, with its latest version aside. Returns whether it did."""
        if not os.path.isfile(path) or is_untouched(path, self.began_at):
            return False
        databases.settle(path)
        if was_made or self.has(path, "made"):
            if databases.must_stay(path):
                return False
            self.shelf.put(path)
            return True
        if (first := next((event for event in self.events.get(path, ()) if event.original), None)) is None:
            return False
        original = self.shelf.place_of(path, first.original)
        if not (original.exists() or (first.appends and first.size <= os.path.getsize(path))):
            return False
        self.shelf.put(path, keeps_file=True)
        if original.exists():
            copy_with_time(original, path)
        else:
            os.truncate(path, first.size)
        return True


def has_files_to_undo(run: _core.Job) -> bool:
    words = run.words_in(_LIST)
    return bool(set(words) - {_OPENED, _CLOSED}) and _UNDONE not in words


def note_undone(run: _core.Job) -> None:
    run.add_word(_LIST, _UNDONE)
