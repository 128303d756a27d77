"""Takes a cell's resume points, and puts an earlier run's back."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import weakref
from collections.abc import Callable
from importlib import import_module
from typing import Any

from .. import _core
from ..common import notices
from ..common.cell_format import Resuming
from ..common.import_hooks import when_imported
from ..state import generators
from ..transfer.sent_generators import is_generator
from .errors import ResumeError
from .files import Event, Files, Listed
from .frameworks import torch as of_torch
from .loops import Loop, State
from .points import Draft, Point, Points, Position, Saved
from .state import draws
from .state.changes import Changes, LoadedChanges
from .state.observation import Observation
from .state.walk import Walk
from .team import Folder, Team
from .witness import Witness

_LATEST_SIGN_OF_LIFE = 30


class Keeper:
    """Holds the chain of points that leads to the present turn: one for each loop around it, and one for each loop
    that has ended on the way. A later run goes through the cell from its top, and applies each as it comes to its loop.
    """

    def __init__(self, plan: Resuming, folder: Folder, team: Team, step: Callable[[], int | None]) -> None:
        self._plan, self._folder, self._team = plan, folder, team
        self._points = Points(plan["work"], folder, team, plan["earlier_store"])
        pending, self.was_finished = self._points.choose()
        self.pending = {point.position[:2]: point for point in pending}
        self.last_of_earlier_run = pending[-1] if pending else None
        self._chain: list[tuple[int, Point]] = []
        """Each point comes with the serial number of its loop."""
        self._draft: tuple[Loop, Draft, Saved] | None = None
        self.witness: Witness | None = None
        self._expected: dict[str, Any] = {}
        self._serial = max((point.position.facts["serial"] for point in pending), default=0)
        self._collectives: int | None = None
        self._is_alone = all(point.position.is_alone for point in pending)
        self._without_draws: set[int] = set()
        self.has_written = False
        self._files = Files([store.folder for store in self._points.stores], step, self._record)
        self._first_draws: dict[str, Any] = pending[-1].saved().first_draws if pending else {}
        self._modules_at_start = set(sys.modules).difference(pending[-1].saved().imports if pending else ())
        self._others_files: set[str] = set()

    def open(self) -> None:
        """Raises `ResumeError`. The lines that run again draw what they drew, also without a seed."""
        self._check_files(list(self.pending.values()))
        self._points.adopt(list(self.pending.values()))
        for module in draws.MODULES:
            when_imported(module, _if_living(self._settle_first_draws, module))

    def _settle_first_draws(self, module: str) -> None:
        if module in self._first_draws:
            generators.put_back({module: self._first_draws[module]})
        else:
            self._first_draws.update(generators.states_of([module]))

    def _check_files(self, chain: list[Point]) -> None:
        if not chain:
            return
        job, store = chain[-1].job, chain[-1].store
        notes = json.loads(job.notes())["run"]
        way_back = os.path.relpath(notes["folder"], notes["resume"]["store"])
        moved_to = os.path.join(store, way_back) if store != notes["resume"]["store"] else None
        listed = {file.name: file for point in chain for file in point.saved().files}
        lines = (json.loads(line) for run in self._points.runs for line in run.words_in("files") if line.endswith("]"))
        events = [Event(*fields) for writer, *fields in lines if writer == self._points.writer]
        self._files.check(listed.values(), [event.name for event in events if not event.is_new], moved_to)
        times = (one.stat().st_mtime for run in self._points.runs for one in os.scandir(run.folder))
        alive_at = max(times) + _LATEST_SIGN_OF_LIFE

        def is_others(path: str) -> bool:
            return self.was_finished or (os.path.exists(path) and os.path.getmtime(path) > alive_at)

        self._others_files = {
            name for name, file in listed.items() if self._team.is_trial or is_others(self._files.path_of(file))
        }
        later = (event for event in events if event.is_new and event.step >= chain[-1].entry.step)
        self._files.take_back(
            (event for event in later if event.name not in listed and not self._team.is_trial), is_others
        )

    def _record(self, event: Event) -> None:
        self._folder.job().add_word("files", json.dumps([self._points.writer, *event]))

    def note_written(self, path: Any) -> None:
        self._files.note_written(path)

    def close(self) -> None:
        self._files.close()
        self.discard_draft()
        self._points.wait()
        self._first_draws = {}

    def _walk(self, loop: Loop, with_assigned: bool) -> Walk:
        assert loop.scope is not None
        walk = Walk(loop.scope, with_assigned)
        return Walk(loop.scope, with_assigned) if of_torch.reshard(walk) else walk

    def observe(self, loop: Loop) -> None:
        walk = self._walk(loop, with_assigned=False)
        values = [found.value for found in walk.found.values()]
        loop.before, loop.files_before = Observation(walk), self._files.statuses(values)
        loop.generators = [one for one in values if is_generator(one) and walk.found[id(one)].digest is not None]
        self._collectives = self._team.collectives() if self._collectives is None else self._collectives

    def is_alone(self) -> bool:
        self._is_alone &= self._collectives in (None, self._team.collectives())
        return self._is_alone

    def try_out(self, loop: Loop, replayed: set[int]) -> None:
        """In the middle of a turn. Raises `CannotSave` for what would keep the loop from being saved."""
        assert loop.scope is not None and loop.before is not None
        walk = Walk(loop.scope, with_assigned=True)
        of_torch.require_whole_state(walk, self._without_draws)
        Changes(loop.scope, loop.before, walk, replayed, is_trial=True).pickled(None)

    def write(self, loop: Loop, steps: int, entries: dict[str, int], replayed: set[int], has_ended: bool) -> None:
        """Raises `CannotSave`. The point of a turn counts once `confirm` has seen the step after it."""
        assert loop.scope is not None and loop.before is not None
        self.discard_draft()
        self._expected = {}
        walk = self._walk(loop, with_assigned=True)
        of_torch.require_whole_state(walk, self._without_draws)
        changes = Changes(loop.scope, loop.before, walk, replayed)
        before_fetch = None if has_ended or loop.draws_before_fetch is None else tuple(loop.draws_before_fetch)
        modules = changes.old_among(walk.instances("torch.nn", "Module"))
        loaders, buckets = changes.old_among(of_torch.loaders_with_workers(walk)), of_torch.orders_of_buckets(modules)
        extra = draws.read().of_modules, before_fetch, loaders, buckets, self._team.history(modules), loop.result
        pickled = changes.pickled(extra)
        if has_ended and changes.lacks_a_result:
            return
        self._serial += 1
        facts = {**loop.facts, "serial": self._serial}
        position = Position(loop.site.name, loop.entry, -1 if has_ended else loop.turn, self.is_alone(), facts)
        chain = [point for serial, point in self._chain if serial < loop.serial]
        statuses = self._files.statuses(found.value for found in walk.found.values())
        written = {path: status for path, status in statuses.items() if loop.files_before.get(path) != status}
        imports = [name for name in list(sys.modules) if name not in self._modules_at_start]
        with self._failure_reported():
            draft = self._points.begin(_core.Kind.RESUME_POINT, position, steps, chain, pickled.size)
            saved = Saved((), [], loop.steps_at_entry, dict(entries), self._first_draws, {}, imports)
            self._draft = loop, draft, saved
            stored, files = pickled.store(draft.put), self._files.store(written, 2 * pickled.size, draft.put)
            self._draft = loop, draft, saved._replace(changes=stored, files=files)
            self.witness = Witness()
            if has_ended:
                self.confirm()

    @contextlib.contextmanager
    def _failure_reported(self) -> Any:
        try:
            self._points.wait()
            problem, self._points.problem = self._points.problem, ""
            if problem:
                self._chain = self._chain[:-1]
                raise _core.Refusal(problem)
            yield
        except (_core.Refusal, OSError) as error:
            self.discard_draft()
            notices.say(f"a resume point could not be written, and the one before it stays ({error})")

    def discard_draft(self) -> None:
        if self._draft is not None:
            self._draft[1].writer.close()
            self._draft = self.witness = None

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
                loop.turn_of_point, self.has_written = draft.point.position.turn, True

    def restore(self, loop: Loop, point: Point, fetch: Callable[[], Any] | None) -> Saved:
        """`fetch` takes one item from the loop's iterator, which has to get to the point's turn."""
        assert loop.scope is not None
        saved = point.saved()
        for name in (name for name in saved.imports if name not in sys.modules):
            # A module that the code has made for itself cannot be imported, and does not have to be.
            with contextlib.suppress(Exception):
                import_module(name)
        changes = LoadedChanges(loop.scope, saved.changes, point.blob)
        states, before_fetch, loaders, buckets, history, loop.result = changes.extra
        self._team.go_on_from(history)
        if fetch is not None:
            loop.replay(fetch, point.position.turn, before_fetch and draws.Draws(*before_fetch))
        of_torch.start_workers(loaders)
        of_torch.lay_out_buckets(buckets)
        self._files.statuses(found.value for found in Walk(loop.scope, False).found.values()) if saved.files else None
        self._files.put_back(saved.files, point.blob, self._may_cut)
        changes.apply()
        generators.put_back(states)
        point.release()
        if not self.is_alone():
            # A rank may read a file that another has put back.
            self._team.meet(None)
        self._chain = [*(pair for pair in self._chain if pair[0] < loop.serial), (loop.serial, point)]
        loop.turn = loop.turn_of_point = point.position.turn
        loop.state = State.SKIPPED if point.position.turn < 0 else loop.state
        self.witness, self._expected = (Witness(), saved.witness) if saved.witness else (None, {})
        return saved

    def _may_cut(self, file: Listed) -> bool:
        return file.name not in self._others_files

    def finish(self, steps: int) -> None:
        """Notes that the cell has run to its end, so that the store may let go of its points when it needs the room."""
        if self.was_finished and self._chain and not self.has_written and not self._plan["earlier_store"]:
            return
        self.discard_draft()
        self._files.delete_what_was_set_aside()
        position = Position("", 0, -1, self.is_alone(), {"serial": self._serial + 1})
        with self._failure_reported():
            draft = self._points.begin(_core.Kind.FINISHED, position, steps, [point for _, point in self._chain], 0)
            self._points.commit(draft, Saved((), [], 0, {}, {}, {}, []))
        with self._failure_reported():
            pass


def _if_living(method: Callable[[str], None], module: str) -> Callable[[Any], None]:
    reference = weakref.WeakMethod(method)
    return lambda _: living(module) if (living := reference()) is not None else None
