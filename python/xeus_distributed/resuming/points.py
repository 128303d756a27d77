"""Resume points as entries of the catalogue: writing them, and choosing the one to go on from."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .. import _core
from ..common import notices, stores
from . import file_history
from .errors import ResumeError
from .file_versions import Listed
from .team import Folder, Team


class Position(NamedTuple):
    """Where in the cell's loops a point was taken."""

    site: str
    entry: int
    """How often the cell had come to that loop."""
    turn: int
    """The turns that were made. It is -1 once the loop has ended."""
    is_alone: bool
    """Whether the rank has trained without a collective so far, so that its peers may go on from other points."""
    facts: dict[str, Any]
    """What a framework has to be told before its loop begins."""


class Saved(NamedTuple):
    """What a point's index holds."""

    changes: tuple[Any, ...]
    files: list[Listed]
    """For the entry of finished work, the tables as the work found them."""
    steps_at_entry: int
    entries: dict[str, int]
    first_draws: dict[str, Any]
    witness: dict[str, Any]
    imports: list[str]
    """What the cell had imported by then. An import may draw, which must not happen after the point a second time."""
    reads: list[str]
    """The blobs that list the data files which the cell had read."""
    generators: tuple[tuple[Any, bytes], ...] = ()
    """The path to each generator of a data set, with its pickled state as the loop began."""


class Point:
    """A point holds one loop's changes. The points that it `needs` bring a run to where that loop begins."""

    def __init__(self, entry: _core.Entry, job: _core.Job, store: str) -> None:
        self.entry, self.job, self.store = entry, job, store
        self.position = Position(*json.loads(entry.position))
        self._blobs: dict[str, Any] = {}

    def blob(self, name: str) -> Any:
        return self._blobs[name] if name in self._blobs else _core.SaveFolder(self.job).load(name)

    def saved(self) -> Saved:
        saved = Saved(*pickle.loads(self.blob(self.entry.index)))
        return saved._replace(files=[Listed(*file) for file in saved.files])

    def verify(self) -> None:
        """Raises `Refusal` if some blob is damaged. Reading them is the check, so the large ones are kept."""
        folder = _core.SaveFolder(self.job)
        for name in folder.blobs_of(self.entry.file):
            if memoryview(blob := folder.load(name)).nbytes > 8 << 20:
                self._blobs[name] = blob

    def release(self) -> None:
        self._blobs = {}


def runs_of(work: str, all_stores: list[_core.JobStore]) -> Iterator[tuple[_core.JobStore, _core.Job]]:
    for store in {store.folder: store for store in all_stores}.values():
        for job, notes in stores.resumable_runs(store):
            if notes["work"] == work:
                yield store, job


class Points:
    """One rank's resume points, in all the runs of one piece of work."""

    def __init__(self, work: str, folder: Folder, team: Team, earlier_store: str) -> None:
        self._work, self._folder, self._team = work, folder, team
        self.stores = folder.stores() + ([stores.configured(earlier_store)] if earlier_store else [])
        self._own = folder.new_entry(_core.Kind.RESUME_POINT)
        self.writer, self.ranks = [self._own.task, self._own.member], self._own.ranks
        self._committing: threading.Thread | None = None
        self._ids_in_own_folder: set[str] = set()
        self.runs: list[_core.Job] = []
        self.is_shared = False
        """Whether all ranks go on from the same turn."""
        self.problem = ""
        """Why the last point could not be written."""

    def choose(self) -> tuple[list[Point], Point | None]:
        """The latest sound point that every rank has, after those that it needs, and the entry of finished work."""
        chains, damage = self._chains(), ""
        while True:
            is_alone = all(chain[-1].position.is_alone for chain in chains[:1])
            everyone = self._team.meet([is_alone, list(map(_key_of, chains))])
            self.is_shared = not all(alone for alone, _ in everyone)
            if self.is_shared:
                common = [key for key in everyone[0][1] if all(key in keys for _, keys in everyone)]
                chains = [chain for key in common for chain in chains if _key_of(chain) == key]
            problem = _damage_in(chains[0]) if chains else ""
            if not any(self._team.meet(bool(problem))):
                break
            damage, chains = problem or damage, chains[bool(problem) :]
        if damage:
            notices.say(f"a resume point is passed over, since {damage.partition('. %')[0]}")
        chain = chains[0] if chains else []
        is_finished = bool(chain) and chain[-1].entry.kind == _core.Kind.FINISHED
        return (chain[:-1], chain[-1]) if is_finished else (chain, None)

    def _chains(self) -> list[list[Point]]:
        chains = []
        for store, job in runs_of(self._work, self.stores):
            self.runs.append(job)
            entries = _core.SaveFolder(job).list()
            for entry in entries:
                if entry.damage:
                    notices.say(f"a resume point may be passed over, since {entry.damage.partition('. %')[0]}")
                elif entry.position and entry.ranks != self._own.ranks:
                    raise ResumeError(f"the run {job.name} had {entry.ranks} ranks, and this one has {self._own.ranks}")
            points = {entry.id: Point(entry, job, store.folder) for entry in entries if self._is_own(entry)}
            whole = (point for point in points.values() if points.keys() >= set(point.entry.needs))
            chains += [[*(points[needed] for needed in point.entry.needs), point] for point in whole]
        return sorted(chains, key=_progress_of, reverse=True)

    def other_works(self, notebooks_folder: str) -> list[list[_core.Job]]:
        """The runs of each other piece of work in that folder, and each run there that has built on partial results."""
        found: dict[str, list[_core.Job]] = {}
        for store in self.stores:
            for job, notes in stores.runs_with_notes(store):
                work = notes["id"] if "after_partial" in notes else notes.get("resume", {}).get("work")
                if work and work != self._work and notes["folder"] == notebooks_folder:
                    found.setdefault(work, []).append(job)
        return list(found.values())

    def _is_own(self, entry: _core.Entry) -> bool:
        return bool(entry.position) and [entry.task, entry.member] == self.writer

    def begin(self, kind: _core.Kind, position: Position, step: int, chain: list[Point], size: int) -> Draft:
        """Raises `Refusal` if the store takes no more."""
        self.wait()
        entry = self._folder.new_entry(kind)
        entry.position, entry.step, entry.needs = json.dumps(position), step, [point.entry.id for point in chain]
        self._folder.make_room(entry, size * entry.ranks if position.is_alone else size)
        return Draft(Point(entry, self._folder.job(), ""), self._folder.new_writer(), chain)

    def commit(self, draft: Draft, saved: Saved) -> None:
        """The training goes on while the disk catches up."""
        draft.point.entry.index = draft.put(pickle.dumps((*saved._replace(files=list(map(tuple, saved.files))),)))  # type: ignore[arg-type]
        self._in_background(lambda: self._commit(draft))

    def adopt(self, chain: list[Point]) -> None:
        """Copies the chain into this run's folder if it comes from a store that the next session may not have."""
        if any(point.store not in [store.folder for store in self._folder.stores()] for point in chain):
            self._in_background(lambda: self._copy(chain))

    def _in_background(self, write: Callable[[], None]) -> None:
        def run() -> None:
            try:
                write()
            except (_core.Refusal, OSError) as error:
                self.problem = str(error)

        self.wait()
        self._committing = threading.Thread(target=run, daemon=True)
        self._committing.start()

    def _commit(self, draft: Draft) -> None:
        with contextlib.closing(draft.writer):
            self._copy(draft.chain)
            draft.writer.commit(draft.point.entry, lambda: None)
        self._ids_in_own_folder.add(draft.point.entry.id)
        self._folder.drop_unneeded()
        # Once this run has a second point to fall back on, or has finished, the earlier runs' points can go.
        if len(self._ids_in_own_folder) > 1 or draft.point.entry.kind == _core.Kind.FINISHED:
            for job in self.runs:
                if os.path.samefile(job.folder, self._folder.path()):
                    continue
                with contextlib.suppress(_core.Refusal):
                    if not job.is_read_only():
                        saves = _core.SaveFolder(job)
                        saves.drop(list(filter(self._is_own, saves.list())))
            self.runs = []

    def _copy(self, chain: list[Point]) -> None:
        """Each run holds all that its points need, so that any other can be deleted."""
        if not self._ids_in_own_folder:
            file_history.inherit(self.runs, self._folder.job())
        for point in chain:
            if point.entry.id in self._ids_in_own_folder:
                continue
            if not point.store:
                raise _core.Refusal("a point that leads up to it was not written")
            saves, own = _core.SaveFolder(point.job), _core.SaveFolder(self._folder.job())
            with contextlib.closing(self._folder.new_writer()) as writer:
                for name in saves.blobs_of(point.entry.file):
                    # A blob that is there already is not written again.
                    with contextlib.suppress(OSError):
                        os.link(saves.path_of(name), own.path_of(name))
                    writer.put(saves.load(name), lambda: None)
                writer.commit(point.entry, lambda: None)
            self._ids_in_own_folder.add(point.entry.id)

    def drop(self, point: Point) -> None:
        """The points that need it can then not be chosen either."""
        self.wait()
        for job in (*self.runs, self._folder.job()):
            with contextlib.suppress(_core.Refusal):
                saves = _core.SaveFolder(job)
                saves.drop([entry for entry in saves.list() if entry.id == point.entry.id and not job.is_read_only()])

    def wait(self) -> None:
        if self._committing is not None:
            self._committing.join()


class Draft(NamedTuple):
    """A point that does not count yet."""

    point: Point
    writer: _core.SaveWriter
    chain: list[Point]

    def put(self, data: Any) -> str:
        return self.writer.put(data, lambda: None)


def _key_of(chain: list[Point]) -> str:
    return json.dumps([point.position[:3] for point in chain])


def _progress_of(chain: list[Point]) -> tuple[Any, ...]:
    last = chain[-1]
    return last.entry.step, last.entry.kind == _core.Kind.FINISHED, last.position.facts.get("serial", 0)


def _damage_in(chain: list[Point]) -> str:
    try:
        for point in chain:
            point.verify()
    except _core.Refusal as error:
        return str(error)
    return ""
