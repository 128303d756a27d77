"""Takes a work's files back to how it found them, and forward again to each point that a later run applies."""

from __future__ import annotations

import collections
import contextlib
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..common import notices
from . import databases, undoing
from .additions import Additions
from .errors import ResumeError
from .file_history import Event, EventList, FileHistory
from .file_versions import (
    Listed,
    contents_of,
    keep_edited_version,
    masked,
    starts_as,
    status_of,
    touch_in_order,
    write_copy,
)
from .files import LEAST_ROOM_FOR_COPIES, Files, Made, Progress
from .open_files import can_read, move_writers_to_the_end, open_for_writing
from .shelf import Overwritten
from .takeover import Takeover

_ROOM_FOR_TABLES = 4 << 20


class EarlierFiles(NamedTuple):
    """The files that an earlier run's points list."""

    listed: list[Listed]
    read_copy: Callable[[Listed], Any]
    moved_to: str | None
    """Where that run's folder is now, if its store has moved."""
    replaces_missing: bool
    others_that_touched: Callable[[str], list[FileHistory]]
    """The histories of the notebook's other cells with `resume=on` that have changed a path."""
    tables: Mapping[str, Callable[[], Any]]
    """By name, what reads a table as the finished work found it."""


class ReturningFiles(Files):
    """The files of a cell that may go on from earlier runs. It touches none that is not that work's alone to undo."""

    def __init__(self, stores: list[str], progress: Progress, events: EventList, original: str) -> None:
        self._history = FileHistory([], os.getcwd())
        self._additions = Additions(self._history.shelf, original)
        self._takeover: Takeover | None = None
        self._undone: set[str] = set()
        self._of_others: set[str] = set()
        """The files that are not this rank's to cut, since what was added to them may be somebody else's."""
        self._of_all_trials: set[str] = set()
        """The shared files that the notebook has put back, and that this trial has not written since."""
        self._reset: set[str] = set()
        """The logs that have lost the work's lines, so that a point's copy has to replace them."""
        self._without_copy: dict[str, Listed] = {}
        """The files that have to return with a point, and of which the one in the folder is the only copy."""
        self.first_times: dict[str, int] = {}
        """When the earlier run wrote each file that has come back with a new time."""
        super().__init__(stores, progress, events, original)

    def note_written(self, path: Any, appends: bool = False, is_open: bool = False) -> None:
        if not is_open:
            self._of_all_trials.discard(os.path.abspath(os.fsdecode(path)))
        super().note_written(path, appends, is_open)

    def note_rewritten(self, path: str, before: Overwritten | None) -> None:
        if self._is_cells_thread():
            self._of_all_trials.discard(path)
        super().note_rewritten(path, before)

    def _keep_overwritten(self, path: str, before: Overwritten) -> None:
        super()._keep_overwritten(path, before)
        if self._takeover is not None:
            self._takeover.note_rewritten(path, before)

    def _note_log(self, path: str) -> None:
        # A takeover leaves each log with the end that the finished run has noted.
        if self._takeover is None:
            super()._note_log(path)

    def _keep_before_overwriting(self, path: str) -> None:
        if path in self._without_copy and starts_as(path, self._without_copy[path]):
            self._shelf.put(path, keeps_file=True)
        super()._keep_before_overwriting(path)

    def _before_removal(self, path: str, written: list[str]) -> None:
        for needed in self._without_copy.keys() - self._written:
            if Path(needed).is_relative_to(path) and os.path.isfile(needed):
                self._shelf.put(needed, keeps_file=True)
        for removed in self._undone.intersection(written):
            self._shelf.drop(removed, [""])

    def store_tables(self, put: Callable[[Any], str], keys: set[str]) -> list[Listed]:
        """Copies the smallest files that the work has rewritten at greater length, as the work found them."""
        grown, listed, room = [], [], _ROOM_FOR_TABLES
        for path in {*self._overwritten, *self._undone}:
            before, now = status_of(original := str(self._shelf.place_of(path, self._original))), status_of(path)
            if before and now and before[0] < now[0]:
                grown.append((before, path, original))
        for (size, changed_at_ns), path, original in sorted(grown):
            if (room := room - size) >= 0:
                copy = put(masked(contents_of(original), keys))
                listed.append(Listed(self._name_of(path), size, 0, copy, False, changed_at_ns, ""))
        return listed

    def make_again(self, made: Made) -> None:
        with self._unheard():
            for name in made.folders:
                self._folders.add(path := os.path.join(self.folder, name))
                # A folder outside the notebook's may be on a disk that this session lacks.
                with contextlib.suppress(OSError):
                    os.makedirs(path, exist_ok=True)
            for name in made.prepared:
                self._prepared.add(path := os.path.join(self.folder, name))
                self._shelf.bring_back(path)

    def path_of(self, file: Listed) -> str:
        return os.path.join(self.folder, file.name)

    def go_back(
        self, history: FileHistory, writer: Any, earlier: EarlierFiles, is_finished: bool, is_trial: bool
    ) -> None:
        """Leaves the files as the work found them, until each returns with its point. Raises `ResumeError`."""
        self._history, by_path = history, {self.path_of(file): file for file in earlier.listed}
        self._without_copy = {path: file for path, file in by_path.items() if not file.copy}
        paths = {*by_path, *history.paths_of(writer)}
        self._takeover = Takeover(history, self._original, self._unheard) if is_finished else None
        undoes = not (is_finished and is_trial)
        logs = set(filter(history.is_appended_to, paths))
        shared = {path for path in paths if history.is_shared(path)}
        shared.update(path for path in logs if any(map(history.ran_beside, earlier.others_that_touched(path))))
        with self._unheard():
            own_logs = self._part_logs_from_others(paths, logs, shared) if undoes else set()
        changed = set(filter(history.has_changed_since, paths))
        changed -= (as_found := set(filter(history.is_as_found, changed)))
        # A cell above may start a log anew, with its header.
        self._reset = {path for path in changed & by_path.keys() if os.path.getsize(path) < by_path[path].size}
        self._reset.update(path for path in logs if not (os.path.exists(path) or history.has_many_writers(path)))
        self._of_others = changed | shared
        if is_finished:
            # Finished work has dropped its copies of the files that it found.
            self._of_others.update(path for path in paths - own_logs if not (undoes and history.is_own(path)))
            self._of_others.update(filter(os.path.exists, logs - own_logs))
        self._of_all_trials = set(filter(history.has_many_writers, paths)) if is_trial else set()
        with self._unheard():
            if self._takeover is not None and undoes:
                for path in filter(os.path.isfile, logs & self._reset):
                    self._takeover.keep_short_log(path)
            for path in changed:
                if undoes:
                    self.events.add(Event(self._name_of(path), "changed by others"))
                if path in by_path:
                    self._keep_others_version(by_path[path], earlier)
            for file in earlier.listed:
                self._check(file, earlier)
            for path in paths - self._of_others:
                # A version that waits aside while finished work lacks the file is one that the work has deleted.
                if is_finished and not os.path.exists(path):
                    continue
                if path not in as_found and history.undo(path, path in by_path and by_path[path].is_new):
                    move_writers_to_the_end(path)
                self._undone.add(path)
        if self._takeover is not None:
            kept = filter(os.path.isfile, self._of_others - logs)
            tables = (path for path in kept if history.is_in_order(path, earlier.others_that_touched))
            originals = {os.path.join(self.folder, name): read for name, read in earlier.tables.items()}
            self._takeover.watch_tables(tables, originals, self._is_cells_read)

    def repeat_no_lines(self, history: FileHistory) -> None:
        """For finished work without any point, as a map is. It undoes no file, since nothing would put one back."""
        self._takeover = Takeover(history, self._original, self._unheard)
        for path in filter(os.path.isfile, filter(history.is_appended_to, history.events)):
            self._takeover.keep_log(path, is_shared=True)

    def _part_logs_from_others(self, paths: set[str], logs: set[str], shared: set[str]) -> set[str]:
        """Takes out of the logs what others have added. Returns those that a takeover may then undo."""
        if self._takeover is None:
            # A turn may begin a file with its header, and only then append to it, as Lightning's logger does.
            made = (path for path in paths if self._history.has(path, "made"))
            logs = logs | set(filter(self._history.end_of_log, made))
            for path in logs - shared:
                self._additions.take_out(self._history, path)
            for path in logs:
                self._note_log(path)
            return set()
        for path in paths - shared:
            self._takeover.mend(path)
        return {path for path in filter(os.path.isfile, logs) if self._takeover.keep_log(path, path in shared)}

    def put_in_additions(self, only_existing: bool = False) -> None:
        """For when the logs are as far as the earlier runs' points take them."""
        with self._unheard():
            for path in self._history.events:
                if os.path.exists(path) or not only_existing:
                    self._additions.put_in(path)

    def _is_cells_read(self, path: str) -> bool:
        return self._is_cells_thread() and path not in self._written

    def clear_away_again(
        self, made: Made, first_times: list[dict[str, int]], others_that_touched: Callable[[str], list[FileHistory]]
    ) -> None:
        """For when every rank has put its point's files back. `first_times` has each rank's."""
        times = {os.path.join(self.folder, name): at for name, at in made.cleared_away.items()}
        self._cleared_away.update(times)
        with self._unheard():
            undoing.clear_away_again(times, collections.ChainMap(*first_times), self._history, others_that_touched)

    def undo_folders(self, writer: Any) -> None:
        """For when every rank has gone back."""
        own = {path for path, writers in self._history.folders.items() if writer in writers}
        with self._unheard():
            self._undone.update(undoing.undo_folders(self._history, own))

    def _is_others_log(self, path: str) -> bool:
        return path in self._of_others and path not in self._reset and self._history.is_appended_to(path)

    def _keep_others_version(self, file: Listed, earlier: EarlierFiles) -> None:
        path = self.path_of(file)
        if self._takeover is not None and self._takeover.has_log(path):
            return
        is_open_log = any(target == path and not can_read(number) for number, target in open_for_writing())
        if not file.copy or file.link or is_open_log or self._is_others_log(path) or starts_as(path, file):
            return
        if databases.has_new_ids(path, earlier.read_copy(file)):
            return
        # Another cell's version returns with that cell's point, if it fits into one.
        is_small = os.path.getsize(path) < LEAST_ROOM_FOR_COPIES
        if not (is_small and any(other.has_left(path) for other in earlier.others_that_touched(path))):
            keep_edited_version(path, file.name, earlier.read_copy(file))

    def _check(self, file: Listed, earlier: EarlierFiles) -> None:
        path, moved_to = self.path_of(file), earlier.moved_to
        self._shelf.bring_back(path)
        if not file.copy and not starts_as(path, file):
            for other in (str(self._shelf.place_of(path)), os.path.join(moved_to or self.folder, file.name)):
                if starts_as(other, file) and not self._history.has_changed_since(path):
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    shutil.copyfile(other, path)
                    break
        if not os.path.exists(path):
            # The first rank deletes an old checkpoint's folder, with the other ranks' files in it.
            was_deleted = self._history.has(path, "deleted") or self._history.has_cleared_away(path)
            may_lack = was_deleted or self._is_temporary(file.name) or file.link
            takes_copy = file.copy and (moved_to is not None or earlier.replaces_missing)
            # Phases of one training take over each other's checkpoints.
            if not (may_lack or takes_copy or earlier.others_that_touched(path)):
                cure = "; resume=always takes the point's copy" if file.copy else ""
                raise ResumeError(f"the file {file.name} is missing, which that run wrote{cure}")
        elif not file.copy and not starts_as(path, file):
            raise ResumeError(f"the file {file.name} is no longer as that run wrote it")

    def bring_back_the_rest(self) -> None:
        """Each file that was not written again returns, with what others had added to it.

        What was made from partial results stays aside, or it would pass for a result of the whole training.
        """
        with self._unheard():
            for path in self._undone.difference(self._history.of_partial_results()):
                self._shelf.bring_back(path)
            if self._takeover is not None:
                self._takeover.end(self._overwritten)
        self.put_in_additions()

    def finish(self, is_trial: bool) -> None:
        """Drops the other versions. A file that is absent now is none of the finished work's, and stays aside.

        Work that was finished before gets back all that it had.
        """
        if self._takeover is not None:
            self.bring_back_the_rest()
        absent = {path for path in (*self._undone, *self._history.of_partial_results()) if not os.path.exists(path)}
        with self._unheard():
            # Another trial's versions stay, since it may not have come to its point yet.
            for path in {*self._undone, *self._of_others, *self._written, *self._overwritten} - absent:
                self._shelf.drop(path, ["", self._original, undoing.held_back(self._original)])
                if not (is_trial and self._history.has_many_writers(path)):
                    self._additions.drop(path)
        self._undone = set()

    def put_back(self, listed: list[Listed], get: Callable[[str], Any], is_shared_now: Callable[[str], bool]) -> None:
        with self._unheard():
            for file in listed:
                self._written.add(path := self.path_of(file))
                self._listed.add(path)
                self._announced.add(path)
                if file.is_new:
                    self._new.add(path)
                if not os.path.exists(path):
                    self._put_back(path, file, get)
                elif self._is_others_log(path) or path in self._of_all_trials:
                    continue
                elif file.copy and self._history.is_appended_to(path) and is_shared_now(path):
                    self._put_in_front(path, file, get(file.copy))
                elif file.copy and not starts_as(path, file) and databases.has_new_ids(path, get(file.copy)):
                    databases.add_missing_rows(path, get(file.copy))
                    notices.say(
                        f"resume=on: {file.name} has entries with new ids, so it keeps all of its rows, "
                        "also those of turns that are made again"
                    )
                else:
                    if self._takeover is not None:
                        self._takeover.cut_table(path, file)
                    self._put_back(path, file, get)
            self._touch(listed)

    def _touch(self, listed: list[Listed]) -> None:
        """A log keeps its time, which tells who has written to it last. So does a file with others' rows."""
        moments = collections.defaultdict[int, list[str]](list)
        for file in listed:
            is_others = (path := self.path_of(file)) in self._of_all_trials or self._history.is_appended_to(path)
            if not (file.link or is_others) and (status_of(path) or (-1,))[0] == file.size:
                moments[file.changed_at_ns] += [path, *self._folders.intersection(map(str, Path(path).parents))]
                self.first_times[path] = file.changed_at_ns
        touch_in_order([moments[moment] for moment in sorted(moments)])

    def _put_in_front(self, path: str, file: Listed, earlier_lines: Any) -> None:
        """For a log that was this writer's alone, and to which another has added while it was out of use."""
        self._of_others.add(path)
        if not starts_as(path, file):
            Path(path).write_bytes(bytes(earlier_lines) + Path(path).read_bytes())

    def _put_back(self, path: str, file: Listed, get: Callable[[str], Any]) -> None:
        if path in self._undone:
            self._shelf.bring_back(path)
        is_other_link = (os.readlink(path) if os.path.islink(path) else "") != file.link
        # Writing through another link, hard or symbolic, would spoil the file that it leads to now.
        if is_other_link or (os.path.isfile(path) and os.stat(path).st_nlink > 1 and not starts_as(path, file)):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            Path(path).unlink(missing_ok=True)
            if file.link:
                os.symlink(file.link, path)
        if not starts_as(path, file):
            if file.copy:
                write_copy(path, file, get(file.copy))
            elif starts_as(str(self._shelf.place_of(path)), file):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                shutil.copyfile(self._shelf.place_of(path), path)
            elif os.path.isfile(path) and self._without_copy.get(path) == file:
                raise ResumeError(f"the cell has written {file.name} anew, which was too large for a point to keep")
            move_writers_to_the_end(path)
        if path not in self._of_others and starts_as(path, file) and os.path.getsize(path) > file.size:
            os.truncate(path, file.size)
            move_writers_to_the_end(path)

    def redirect_writers(self, renamed: dict[str, str]) -> None:
        """Points open files at the first run's, where the lines that ran again have opened them under new names."""
        for number, path in list(open_for_writing()):
            for first in {path.replace(now, before) for now, before in renamed.items()} & self._listed - {path}:
                with open(first, "ab") as file:
                    os.dup2(file.fileno(), number, inheritable=False)
