"""Takes a cell's resume points, and puts an earlier run's back."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Iterator, Set
from importlib import import_module
from pathlib import Path
from types import BuiltinMethodType
from typing import Any, NamedTuple

from .. import _core
from ..common import notices
from ..common.cell_format import Resuming
from ..common.secret_texts import is_key, secrets_of_environment
from ..state import settings
from ..transfer.sent_generators import is_generator
from . import files
from .errors import ResumeError
from .fetches import FetchLog, Stored
from .file_history import EventList, FileHistory
from .file_versions import Listed, Status
from .frameworks import torch as of_torch
from .loops import Loop, State
from .points import Draft, Point, Points, Position, Saved
from .read_files import ReadFiles
from .returning_files import EarlierFiles, ReturningFiles
from .shelf import label_of
from .state import bulk, bystanders, draws, graphs, guarded, names_of_files
from .state.changes import Changes, LoadedChanges
from .state.kinds import Kind
from .state.replaying import side_effects_undone
from .state.walk import Walk
from .team import Folder, Team
from .witness import Witness
from .writers import Writers


class _Beside(NamedTuple):
    """What a point holds besides the changes to the loop's objects."""

    draws: dict[str, Any]
    fetches: Stored
    settings: dict[tuple[str, str], Any]
    environment: dict[str, str]
    names_of_files: bytes
    loaders: list[Any]
    buckets: list[tuple[Any, list[Any]]]
    hooks: int
    history: Any
    result: tuple[Any, ...]
    made: bytes


def _changed_variables(before: dict[str, str]) -> dict[str, str]:
    secrets = secrets_of_environment()
    return {name: text for name, text in os.environ.items() if before.get(name) != text and text not in secrets}


def _files_in(walk: Walk) -> list[Any]:
    """The objects that may be open files, including those that only a writer such as `csv.writer` holds."""
    opaque = (found.value for found in walk.found.values() if found.kind is Kind.FIXED)
    parts = (part for value in opaque for part in bulk.inside_of_iterator(value))
    return [part.__self__ if type(part) is BuiltinMethodType else part for part in parts]


def _moved_folder_of(point: Point) -> str | None:
    """Where the notebook's folder of the point's run is now, if its store has moved."""
    notes = json.loads(point.job.notes())["run"]
    way_back = os.path.relpath(notes["folder"], notes["resume"]["store"])
    return os.path.join(point.store, way_back) if point.store != notes["resume"]["store"] else None


class Keeper:
    """Holds the chain of points that leads to the present turn: one for each loop around it, and one for each loop
    that has ended on the way. A later run goes through the cell from its top, and applies each as it comes to its loop.
    """

    def __init__(self, plan: Resuming, folder: Folder, team: Team, progress: files.Progress) -> None:
        self._plan, self._folder, self._team = plan, folder, team
        self._points = Points(plan["work"], folder, team, plan["earlier_store"])
        pending, self._end_of_work = self._points.choose()
        self.was_finished = self._end_of_work is not None
        self.pending = {point.position[:2]: point for point in pending}
        self.last_of_earlier_run = pending[-1] if pending else None
        self._chain: list[tuple[int, Point]] = []
        """Each point comes with the serial number of its loop."""
        self._draft: tuple[Loop, Draft, Saved] | None = None
        self.witness: Witness | None = None
        self._expected: dict[str, Any] = {}
        self._watched: list[tuple[Loop, Point, list[Any]]] = []
        """The points since the last step, each with the gradients that have gone back across it."""
        self._serial = max((point.position.facts["serial"] for point in pending), default=0)
        self._collectives: int | None = None
        self._is_alone = all(point.position.is_alone for point in pending)
        self._without_draws: set[int] = set()
        self.has_written = self._is_closed = False
        self._first_draws: dict[str, Any] = pending[-1].saved().first_draws if pending else {}
        self._modules_at_start = set(sys.modules).difference(pending[-1].saved().imports if pending else ())
        self._events = EventList(folder.job, self._points.writer)
        original = label_of(plan["work"])
        self._files = ReturningFiles([store.folder for store in self._points.stores], progress, self._events, original)
        self._files.is_only_writer = self._points.ranks == 1 and not team.is_trial
        self._reads, self._writers = ReadFiles(self._files), Writers(self._files.is_users)

    def open(self) -> None:
        """Prepares the files and the random generators for the lines that run again. Raises `ResumeError`.

        Those lines draw the same numbers as in the first run, even without a seed.
        """
        self._check_files(list(self.pending.values()))
        self._reads.open(self._files.path_of(file) for point in self.pending.values() for file in point.saved().files)
        self._files.follow_open_logs()
        self._points.adopt(list(self.pending.values()))
        if self._points.is_shared:
            # No rank's lines may write to a file that another rank has yet to put aside.
            self._team.meet(None)
        # Trials, and ranks that train apart, may be writing to each other's folders by now.
        if not self._team.is_trial and (self._points.is_shared or self._points.ranks == 1):
            self._files.undo_folders(self._points.writer)
            self._team.meet(None)
        settle = weakref.WeakMethod(self._settle_first_draws)
        draws.when_each_starts(lambda library: living(library) if (living := settle()) is not None else None)

    def _settle_first_draws(self, library: str) -> None:
        if self._is_closed:
            return
        if library in self._first_draws:
            draws.put_back({library: self._first_draws[library]})
        else:
            self._first_draws[library] = draws.state_of(library)

    def _check_files(self, chain: list[Point]) -> None:
        # The notebook undoes the files of work without any point, but one trial may lack a point where others have one.
        if not (chain or self._team.is_trial):
            if self.was_finished:
                self._files.repeat_no_lines(FileHistory(self._points.runs, self._files.folder))
            return
        moved_to = _moved_folder_of(chain[-1]) if chain else None
        points = {file.name: (file, point) for point in chain for file in point.saved().files}
        listed = [file for file, _ in points.values()]
        is_always = self._plan["is_always"]
        end = self._end_of_work
        tables = (
            {} if end is None else {file.name: functools.partial(end.blob, file.copy) for file in end.saved().files}
        )
        earlier = EarlierFiles(
            listed,
            lambda file: points[file.name][1].blob(file.copy),
            moved_to,
            is_always,
            self._others_that_touched,
            tables,
        )
        history = FileHistory(self._points.runs, self._files.folder, self._folder.job())
        if chain and not is_always:
            pages = map(chain[-1].blob, chain[-1].saved().reads)
            self._reads.go_on_from(pages, history, functools.partial(self._is_result, history, listed))
        if history.events or listed:
            # Putting files back is no event, and must not pass for somebody else's change either.
            self._events.show_life()
        self._files.go_back(history, self._points.writer, earlier, self.was_finished, self._team.is_trial)

    def _is_result(self, history: FileHistory, listed: list[Listed], path: str) -> bool:
        """Whether the path's change is this work's, or an earlier phase's that has not been trained anew since.

        That phase's lines outside its loops have just written it again, maybe with other bytes for the same values.
        """
        is_written = history.has_touched(path) or any(
            Path(self._files.path_of(file)).is_relative_to(path) for file in listed
        )
        if is_written and (not history.has_changed_since(path) or history.is_appended_to(path)):
            return True
        others = self._others_that_touched(path)
        if not os.path.isfile(path):
            return bool(others) and all(other.began_at < history.began_at for other in others)
        # Newer work that has run in this session stands above the cell. Otherwise it has built on the cell's version.
        return any(
            other.began_at < history.began_at
            or (is_written and not other.has_run_since(self._plan["session_began_at"]))
            for other in others
            if other.has_left(path)
        )

    @functools.cached_property
    def _histories_of_other_work(self) -> list[FileHistory]:
        return [FileHistory(runs, self._files.folder) for runs in self._points.other_works(self._files.folder)]

    def _others_that_touched(self, path: str) -> list[FileHistory]:
        return [history for history in self._histories_of_other_work if history.has_touched(path)]

    def note_written(self, path: Any) -> None:
        self._files.note_written(path)

    def close(self) -> None:
        self._reads.close()
        self._files.close()
        self._files.bring_back_the_rest()
        self.discard_draft()
        self._points.wait()
        self._events.close()
        self._is_closed = True

    def _walk(self, loop: Loop, with_assigned: bool) -> Walk:
        assert loop.scope is not None
        walk = Walk(loop.scope, with_assigned, with_figures=True)
        has_waited = guarded.wait_for_futures(found.value for found in walk.found.values())
        return Walk(loop.scope, with_assigned, with_figures=True) if of_torch.reshard(walk) or has_waited else walk

    def _statuses_of_files(self, walk: Walk) -> dict[str, Status]:
        self._reads.pass_on_writes()
        return self._files.statuses([*_files_in(walk), *self._writers.streams()])

    def observe(self, loop: Loop) -> None:
        assert loop.scope is not None
        walk = self._walk(loop, with_assigned=False)
        loop.files_before, loop.files_held = self._statuses_of_files(walk), self._writers.held(walk)
        loop.settings_before, loop.environment_before = settings.readings(), dict(os.environ)
        generators = [found for found in walk.found.values() if is_generator(found.value) and found.digest is not None]
        loop.fetches = FetchLog([found.value for found in generators])
        loop.states_of_generators = tuple(
            (found.path, found.digest.contents) for found in of_torch.in_data_sets(walk, generators) if found.digest
        )
        loop.before = bystanders.observe(walk)
        if self._collectives is None:
            self._collectives = self._team.collectives()

    def observe_imports(self, loop: Loop, modules: Set[str]) -> None:
        assert loop.scope is not None and loop.before is not None
        bystanders.observe_imports(Walk(loop.scope, with_assigned=False), loop.before, modules)

    def is_alone(self) -> bool:
        self._is_alone &= self._collectives in (None, self._team.collectives())
        return self._is_alone

    def try_out(self, loop: Loop, replayed: set[int]) -> None:
        """In the middle of a turn. Raises `CannotSave` for what would keep the loop from being saved."""
        assert loop.scope is not None and loop.before is not None and loop.files_held is not None
        walk, old = Walk(loop.scope, with_assigned=True), loop.before.seen
        self._writers.require_whole_files(loop.files_held, walk, lambda found: id(found.value) in old)
        of_torch.require_whole_state(walk, self._without_draws)
        Changes(loop.scope, loop.before, walk, replayed, is_trial=True).pickled(None)

    def write(self, loop: Loop, steps: int, entries: dict[str, int], replayed: set[int], has_ended: bool) -> None:
        """Raises `CannotSave`. The point of a turn counts once `confirm` has seen the step after it."""
        assert loop.scope is not None and loop.before is not None and loop.files_held is not None
        self.discard_draft()
        self._expected = {}
        walk = self._walk(loop, with_assigned=True)
        self._writers.require_whole_files(loop.files_held, walk, lambda _: True)
        self._writers.require_whole_compiled_files(loop.files_held)
        of_torch.require_whole_state(walk, self._without_draws)
        statuses, layers = self._statuses_of_files(walk), walk.instances("torch.nn", "Module")
        loaders = of_torch.loaders_with_workers(walk)
        bystanders.catch_up(walk, loop.before)
        changes = Changes(loop.scope, loop.before, walk, replayed)
        if not has_ended:
            changes.leave_out_activations()
        written = {path: status for path, status in statuses.items() if loop.files_before.get(path) != status}
        modules = changes.old_among(layers)
        readings = settings.readings().items()
        beside = _Beside(
            draws.read().of_libraries,
            ([], b"") if has_ended else loop.fetches.stored(),
            {key: value for key, value in readings if repr(loop.settings_before.get(key, value)) != repr(value)},
            _changed_variables(loop.environment_before),
            # As bytes, since the pickler would put a path in place of each text.
            pickle.dumps((names_of_files.among(loop.scope, loop.before, self._files.names_of(written)), os.getcwd())),
            changes.old_among(loaders),
            of_torch.orders_of_buckets(modules),
            of_torch.count_of_hooks(),
            self._team.history(modules),
            loop.result,
            pickle.dumps(tuple(self._files.made_so_far())),
        )
        pickled = changes.pickled(tuple(beside))
        if has_ended and changes.lacks_a_result:
            return
        self._serial += 1
        facts = {**loop.facts, "serial": self._serial}
        position = Position(loop.site.name, loop.entry, -1 if has_ended else loop.turn, self.is_alone(), facts)
        self._wait_for_commit()
        chain = [point for serial, point in self._chain if serial < loop.serial]
        imports = [name for name in list(sys.modules) if name not in self._modules_at_start]
        with self._failure_reported():
            draft = self._points.begin(_core.Kind.RESUME_POINT, position, steps, chain, pickled.size)
            saved = Saved((), [], loop.steps_at_entry, dict(entries), self._first_draws, {}, imports, [])
            self._draft = loop, draft, (saved := saved._replace(generators=loop.states_of_generators))
            keys = loop.before.keys | set(filter(is_key, secrets_of_environment()))
            stored, listed = pickled.store(draft.put), self._files.store(written, 2 * pickled.size, draft.put, keys)
            self._draft = loop, draft, saved._replace(changes=stored, files=listed, reads=self._reads.store(draft.put))
            self.witness = Witness(notes_loss=not of_torch.draws_unseen(modules))
            self._watched.append((loop, draft.point, graphs.watch(changes.tensors_with_graphs())))
            if has_ended:
                self.confirm()

    @contextlib.contextmanager
    def _failure_reported(self) -> Iterator[None]:
        try:
            yield
        except (_core.Refusal, OSError) as error:
            self._report_failure(str(error))

    def _report_failure(self, problem: str) -> None:
        self.discard_draft()
        notices.say(f"a resume point could not be written, and the one before it stays ({problem})")

    def _wait_for_commit(self) -> None:
        """A point that has not reached the disk leaves the chain, so that no later point needs it."""
        self._points.wait()
        problem, self._points.problem = self._points.problem, ""
        if problem:
            self._chain = self._chain[:-1]
            self._report_failure(problem)

    def discard_draft(self) -> None:
        if self._draft is not None:
            self._draft[1].writer.close()
            self._draft = self.witness = None

    def take_back_crossed_points(self) -> Loop | None:
        """At a step. Returns the first loop whose point lacks a graph that a backward pass has needed since."""
        crossed, self._watched = [(loop, point) for loop, point, gradients in self._watched if gradients], []
        if not crossed:
            return None
        self.discard_draft()
        for _, point in crossed:
            self._points.drop(point)
        ids = [point.entry.id for _, point in crossed]
        self._chain = list(itertools.takewhile(lambda pair: pair[1].entry.id not in ids, self._chain))
        return crossed[0][0]

    def drop_last_point(self) -> None:
        for _, point in self._chain[-1:]:
            self._points.drop(point)

    def has_missed(self, what: str) -> bool:
        """Whether the first run met this between the restored point and its next step, and this run has not yet."""
        return self.witness is not None and what in self._expected and what not in self.witness.notes

    def confirm(self) -> None:
        """At a step. Raises `ResumeError` if the first one after a restored point differs from the first run's."""
        witness, expected, self.witness, self._expected = self.witness, self._expected, None, {}
        if witness is not None and (difference := witness.difference_from(expected)):
            raise ResumeError(difference)
        if self._draft is not None and witness is not None:
            (loop, draft, saved), self._draft = self._draft, None
            with self._failure_reported():
                self._points.commit(draft, saved._replace(witness=witness.notes))
                self._chain = [*(pair for pair in self._chain if pair[0] < loop.serial), (loop.serial, draft.point)]
                loop.turn_of_point, loop.vain_points, self.has_written = draft.point.position.turn, 0, True

    def restore(self, loop: Loop, point: Point, fetch: Callable[[], Any] | None) -> Saved:
        """`fetch` takes one item from the loop's iterator, which has to get to the point's turn."""
        assert loop.scope is not None
        saved = point.saved()
        for name in saved.imports:
            if name in sys.modules:
                continue
            # A module that the code has made for itself cannot be imported, and does not have to be.
            with contextlib.suppress(Exception):
                import_module(name)
        changes = LoadedChanges(loop.scope, saved.changes, point.blob, checks_orders=not self._plan["is_always"])
        beside = _Beside(*changes.extra)
        self._team.go_on_from(beside.history)
        if fetch is not None:
            with side_effects_undone(loop.scope):
                loop.replay(fetch, point.position.turn, beside.fetches)
        of_torch.start_workers(beside.loaders)
        of_torch.lay_out_buckets(beside.buckets)
        of_torch.skip_hooks(beside.hooks)
        self._files.make_again(made := files.Made(*pickle.loads(beside.made)))
        if saved.files:
            self._files.flush([*_files_in(Walk(loop.scope, with_assigned=False)), *self._writers.streams()])
            renamed = names_of_files.put_back(loop.scope, *pickle.loads(beside.names_of_files))
            self._files.put_back(saved.files, point.blob, self._is_shared_now)
            self._files.redirect_writers(renamed)
        changes.apply()
        settings.put_back(beside.settings)
        os.environ.update(beside.environment)
        draws.put_back(beside.draws)
        loop.result = beside.result
        point.release()
        own_times = self._files.first_times
        # A rank may read a file that another has put back.
        first_times = self._team.meet(own_times) if self._points.is_shared else [own_times]
        self._files.clear_away_again(made, first_times, self._others_that_touched)
        if not self.pending:
            self._files.put_in_additions(only_existing=True)
        self._chain = [*(pair for pair in self._chain if pair[0] < loop.serial), (loop.serial, point)]
        loop.turn = loop.turn_of_point = point.position.turn
        if point.position.turn < 0:
            loop.state = State.SKIPPED
        self.witness, self._expected = (Witness(), saved.witness) if saved.witness else (None, {})
        return saved

    def _is_shared_now(self, path: str) -> bool:
        """Whether another rank or trial has written the file in this run."""
        return bool(FileHistory([self._folder.job()], self._files.folder).others_of(path, self._points.writer))

    def finish(self, steps: int) -> None:
        """Notes that the cell has run to its end, so that the store may let go of its points when it needs the room."""
        if self.pending and not self.was_finished:
            raise ResumeError(
                "the cell has ended without coming to the loop that it had left unfinished. If it skips the training "
                "when a file exists, and another cell has saved partial results there, delete that file"
            )
        self.take_back_crossed_points()
        self.discard_draft()
        self._files.put_in_additions()
        self._note_end(steps)
        self._files.finish(self._team.is_trial)

    def _note_end(self, steps: int) -> None:
        if self.pending:
            # The finished run's points have to stay, since this run has nothing to put in their place.
            notices.say("resume=on: the cell has passed its training by, so not all of the results were taken over")
            return
        if self.was_finished and self._chain and not self.has_written and not self._plan["earlier_store"]:
            return
        self._wait_for_commit()
        position = Position("", 0, -1, self.is_alone(), {"serial": self._serial + 1})
        with self._failure_reported():
            draft = self._points.begin(_core.Kind.FINISHED, position, steps, [point for _, point in self._chain], 0)
            keys = set(filter(is_key, secrets_of_environment()))
            tables = [] if self.was_finished else self._files.store_tables(draft.put, keys)
            self._points.commit(draft, Saved((), tables, 0, {}, {}, {}, [], []))
        self._wait_for_commit()
