"""`%distributed recover`: finds the run that has a name, among this kernel's and then among its folder's."""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from ... import _core
from ...common import notices
from ...common.free_names import RECOVERED
from ...common.stores import wait_for_saves
from ...transfer import references
from ..user_names import UserNames
from . import advice
from .binding import Binder
from .contents import Contents
from .kept_run import Held, KeptRun, notes_of
from .newer_work import NewerWork
from .restoring import Destination, Restoring, Wish
from .unbound import Unbound

_RUNS_IN_MEMORY = 20
_MOST_COMPARED = 5
_RunContents = tuple[KeptRun, Contents]


class _Request(NamedTuple):
    """The words after `%distributed recover`, parsed."""

    names: list[str]
    run: str
    rank: int | None
    step: int | None
    flags: set[str]


class Recovery:
    """Keeps what this kernel's cells have left unbound, and chooses the run that each name is recovered from."""

    def __init__(self, shell: Any, binder: Binder, store: Callable[[], _core.JobStore]) -> None:
        self._shell, self._binder, self._store = shell, binder, store
        self._recovered: dict[str, tuple[str, references.Reference]] = {}
        self._bound_at: dict[str, float] = {}
        """When a cell last bound each name, or `recover` a trained value of it."""
        self._newer_work = NewerWork()
        self._unsettled: list[Unbound] = []
        self._runs: dict[str, KeptRun] = {}
        """By id, the runs that this kernel has started, attached to or recovered from. The latest is last."""
        self._discarded: dict[str, set[str]] = {}
        self._bound: dict[str, set[int]] = {}
        """By id, the runs that left this kernel nothing but their bound results, each with those results' tasks."""

    def hold(self, unbound: Unbound) -> Unbound:
        """Takes the cell's results, so that whatever goes wrong afterwards leaves them to `recover`."""
        self._settle_all()
        self._unsettled.append(unbound)
        return unbound

    def settle(self, unbound: Unbound) -> list[str]:
        """Keeps what has not been bound. Returns the lines that say so."""
        run, outcome = unbound.run, unbound.outcome
        run.task_count = len(outcome.tasks)
        unbound.keep_the_rest()
        self._unsettled = [other for other in self._unsettled if other is not unbound]
        self._bound_at.update(dict.fromkeys(run.bound, time.time()))
        self._newer_work.note_pulled(run)
        if not outcome.tasks or (run.job is None and not run.in_memory):
            has_lost_work = outcome.error is not None and outcome.had_work_to_lose and not run.bound
            return ["Nothing was saved."] if has_lost_work else advice.on_unsaved(unbound)
        contents = run.contents()
        for line in advice.on_replaced(contents, unbound.options.push):
            notices.say(line)
        lines = advice.on_the_rest(unbound, contents)
        if contents.names() or (outcome.was_cut_off and run.unfetched_nodes()):
            self._keep(run, contents)
            lines += self._on_earlier_runs(run, contents)
        else:
            self._bound[run.notes["id"]] = run.bound_tasks
        # Checking the store's budget takes a moment, so a run that added little does it only if its id ends in 0.
        is_small = not run.in_memory and not run.bound and max(task.duration for task in outcome.tasks) < 10
        if unbound.store is not None and run.job is not None and (not is_small or run.notes["id"].endswith("0")):
            _core.keep_within_budget(unbound.store)
        return lines

    def note_split_run(self, job: _core.Job) -> str:
        """A split cell has saved, and is now this kernel's latest run. Returns the advice, should it have failed."""
        self._settle_all()
        run = KeptRun(notes_of(job), job, started_at=job.started_at())
        self._keep(run, contents := run.contents())
        return advice.on_split_cell(contents, UserNames(self._shell))

    def _keep(self, run: KeptRun, contents: Contents) -> None:
        self._remember(run)
        small = {name for entry in contents.entries for name in entry.small_names}
        self._newer_work.note_state({*contents.names(), *small}, UserNames(self._shell))

    def _remember(self, run: KeptRun) -> None:
        self._runs.pop(run.notes["id"], None)
        self._runs[run.notes["id"]] = run
        # What is on the disk can be loaded again, and must not pile up in memory.
        for older in list(self._runs.values())[:-1]:
            older.free_memory()
        on_disk = [
            name for name, kept in self._runs.items() if kept.job is not None and not kept.notes["options"].get("store")
        ]
        for name in on_disk[:-_RUNS_IN_MEMORY]:
            del self._runs[name]

    def _on_earlier_runs(self, run: KeptRun, contents: Contents) -> list[str]:
        self._follow_renamed_jobs()
        runs = [(other, contents if other is run else other.contents()) for other in reversed(self._runs.values())]
        lines = []
        for name in contents.names()[:_MOST_COMPARED]:
            if (trained := self._trained_earlier(name, contents, runs[1:])) is not None:
                lines.append(
                    f"This cell did not train `{name}`, so recover takes it from {trained[0].label}, "
                    f"at step {trained[1].ways(name)[0].entry.step}."
                )
            elif (longer := _longer_attempt(name, runs)) is not None:
                when = " before a restart" if longer[0] is run else ""
                lines.append(
                    f"The `{name}` from {longer[0].label}{when} is kept too: %distributed recover --earlier {name}"
                )
        return lines

    def _trained_earlier(self, name: str, latest: Contents, earlier: Iterable[_RunContents]) -> _RunContents | None:
        """The run to take a name from that the latest run did not train, unless the notebook has bound it since."""
        if latest.is_trained(name) or latest.ways(name)[0].entry.kind == _core.Kind.REPLACED:
            return None
        for run, contents in earlier:
            if run.started_at < self._bound_at.get(name, 0):
                return None
            if name in contents.names() and contents.is_trained(name):
                return run, contents
        return None

    def _settle_all(self) -> None:
        for unbound in list(self._unsettled):
            self.settle(unbound)

    def has(self, name: str) -> bool:
        self._settle_all()
        return any(name in run.contents().names() for run in self._runs.values())

    def held_runs(self) -> dict[str, Held]:
        """By id."""
        self._settle_all()
        held = {run_id: Held({}, tasks) for run_id, tasks in self._bound.items()}
        for run_id, run in self._runs.items():
            held[run_id] = Held(
                {key: pair for key, pair in run.in_memory.items() if pair[1] is not None}, run.bound_tasks
            )
        return held

    def drop_saves_since(self, began_at: float) -> None:
        """For a pruned call, whose model nobody wants. Its save would hide that of a call that really failed."""
        for run in [run for run in self._runs.values() if run.started_at >= began_at]:
            del self._runs[run.notes["id"]]
            if run.job is not None and not run.job.was_deleted():
                _core.SaveFolder(run.job).drop([entry for entry in run.stored() if not entry.position])

    def describe(self) -> str:
        self._settle_all()
        names = dict.fromkeys(name for run in self._runs.values() for name in run.contents().names())
        return f"Saved for %distributed recover: {', '.join(names)}\n" if names else ""

    def _candidates(self) -> Iterator[KeptRun]:
        """The runs to search, the latest first. This kernel's runs and jobs come before other kernels' cells."""
        self._follow_renamed_jobs()
        stored = self._stored_runs()
        jobs = [run for run in stored if run.job is not None and run.job.is_background()]
        others = [run for run in stored if run not in jobs]
        for own in reversed(list(self._runs.values())):
            while jobs and jobs[0].started_at > own.started_at:
                yield jobs.pop(0)
            yield own
        yield from sorted(jobs + others, key=lambda run: run.started_at, reverse=True)

    def _stored_runs(self) -> list[KeptRun]:
        """This folder's runs that have ended, and that this kernel does not know. The latest is first."""
        found = []
        with contextlib.suppress(_core.Refusal):
            store = self._store()
            for name in store.names():
                with contextlib.suppress(_core.Refusal, ValueError):
                    notes = notes_of(job := store.open(name))
                    is_new = notes["id"] not in self._runs and notes["id"] not in self._bound
                    if is_new and notes["folder"] == os.getcwd() and not job.is_running():
                        found.append(run := KeptRun(notes, job, started_at=job.started_at()))
                        run.discarded = self._discarded.get(notes["id"], set())
        return sorted(found, key=lambda run: run.started_at, reverse=True)

    def _follow_renamed_jobs(self) -> None:
        """A job whose name was used again is found anew, under its number."""
        gone = [
            run_id
            for run_id, run in self._runs.items()
            if run.job is not None and run.job.was_deleted() and not any(held for _, held in run.in_memory.values())
        ]
        if gone:
            order = list(self._runs)
            self._runs = {run_id: run for run_id, run in self._runs.items() if run_id not in gone}
            runs = {run.notes["id"]: run for run in self._stored_runs()} | self._runs
            self._runs = {run_id: runs[run_id] for run_id in order if run_id in runs}

    def run_command(self, words: list[str], fetch: Callable[[KeptRun, str], None]) -> None:
        """Runs `%distributed recover`. `fetch` brings a run's saves from one of its nodes."""
        self._settle_all()
        request = _parse_request(words)
        runs = iter([self._run_named(request.run)]) if request.run else self._candidates()
        if "--discard" in request.flags:
            return self._discard(list(runs), request.names)
        wanted, seen = dict.fromkeys(request.names), list[_RunContents]()
        with_everything = bool(request.run) or request.rank is not None
        for run in runs:
            _await_and_fetch(run, [path.rpartition(".")[2] for path in wanted], fetch)
            seen.append((run, contents := run.contents()))
            offer = contents.offer(with_everything and bool(request.run or contents.names()))
            if offer is None or "--earlier" in request.flags:
                if contents.damage:
                    print(*contents.damage, sep="\n")
                continue
            meant = {word: names for word in wanted if (names := _names_meant_by(word, contents, with_everything))}
            if wanted and not meant:
                continue
            names = [name for names in meant.values() for name in names] if wanted else offer.names
            self._restore_best(run, contents, names, request, not wanted)
            if not (wanted := {word: None for word in wanted if word not in meant}):
                return None
        known = list(dict.fromkeys(name for _, contents in seen for name in contents.names(bool(request.run))))
        if "--earlier" in request.flags:
            longer = {name: earlier for name in wanted or known if (earlier := _longer_attempt(name, seen)) is not None}
            for run, attempt in dict.fromkeys(longer.values()):
                names = [name for name in longer if longer[name] == (run, attempt)]
                self._restore(run, names, Wish(attempt, request.rank, request.step), not wanted)
            if longer and longer.keys() >= wanted.keys():
                return None
            raise UsageError(
                "no save that is still to be recovered took over a second and twice the time of the latest; "
                "choose a run from %distributed runs, with run="
            )
        if not known:
            where = f"the run '{request.run}'" if request.run else "this folder's runs"
            with contextlib.suppress(_core.Refusal):
                where += f" in {self._store().folder}"
            raise UsageError(
                f"nothing has been saved by {where}. %distributed runs lists what can be recovered, "
                "and %distributed config store=DIR chooses another store"
            )
        raise UsageError(f"`{next(iter(wanted))}` has not been saved; there is {notices.quoted(known[:20])}")

    def _run_named(self, name: str) -> KeptRun:
        known = (kept for kept in self._runs.values() if kept.job is not None and not kept.job.was_deleted())
        if run := next((kept for kept in known if kept.job is not None and kept.job.name == name), None):
            run.discarded = set()
            return run
        job = self._store().open(name)
        return KeptRun(notes_of(job), job, started_at=job.started_at())

    def _restore_best(
        self, run: KeptRun, contents: Contents, names: list[str], request: _Request, is_whole_save: bool
    ) -> None:
        """Restores the names from the run. One that it did not train may come from an earlier run that did."""
        wish = Wish(None, request.rank, request.step, bool(request.run) or request.rank is not None)
        may_hide = not (wish.with_everything or request.step is not None)
        stays_together = is_whole_save and any(map(contents.is_trained, names))
        others = itertools.dropwhile(lambda other: other.notes["id"] != run.notes["id"], self._candidates())
        untrained = [name for name in names if may_hide and contents.ways(name) and not contents.is_trained(name)]
        earlier = [(other, other.contents()) for other in others][1:] if untrained else []
        hints = []
        for name in untrained:
            if name not in names or (trained := self._trained_earlier(name, contents, earlier)) is None:
                continue
            if stays_together:
                hints.append(
                    f"That run did not train `{name}`, and {trained[0].label} did: %distributed recover {name}"
                )
            else:
                offer = trained[1].offer()
                taken = offer.names if is_whole_save and offer is not None else [name]
                self._restore(trained[0], taken, wish, is_whole_save)
                names = [other for other in names if other not in taken]
        if names:
            if run.notes["id"] not in self._runs:
                self._remember(run)
            self._restore(run, names, wish, is_whole_save)
        for hint in hints:
            print(_core.printable(hint))

    def _restore(self, run: KeptRun, names: list[str], wish: Wish, is_whole_save: bool) -> None:
        destination = Destination(
            self._shell.user_ns, UserNames(self._shell), self._binder, self._recovered, self._newer_work
        )
        # An untrained copy must not keep `recover` from an earlier run that trained the name.
        trained = list(filter(run.contents().is_trained, names))
        for line in Restoring(destination, run, wish).bind(names, is_whole_save):
            print(_core.printable(line))
        self._bound_at.update(dict.fromkeys(trained, time.time()))

    def _discard(self, runs: list[KeptRun], names: list[str]) -> None:
        """Stops offering the names, and frees their memory. The files stay, for `run=` and for other kernels."""
        for run in runs:
            run.discarded.update(names or run.contents().names(with_everything=True))
            kept = run.in_memory.items()
            run.in_memory = {key: held for key, held in kept if not run.discarded.issuperset(held[0].names)}
            run.free_memory()
            self._discarded[run.notes["id"]] = run.discarded


def _parse_request(words: list[str]) -> _Request:
    words = list(itertools.takewhile(lambda word: not word.startswith("#"), words))
    flags = {word for word in words if word in ("--earlier", "--discard")}
    settings = dict(word.split("=", 1) for word in words if "=" in word)
    unknown_settings = settings.keys() - {"run", "rank", "step"}
    if unknown := unknown_settings or [word for word in words if word[0] == "-" and word not in flags]:
        raise UsageError(
            f"recover does not take {min(unknown)}; it takes names, run=, rank=, step=, --earlier and --discard"
        )
    if not all(settings.get(name, "0").isdecimal() for name in ("rank", "step")) or not settings.get("run", "any"):
        raise UsageError("recover needs a number after rank= and step=, and a run's name after run=")
    paths = (name for word in words if word not in flags and "=" not in word for name in word.split(",") if name)
    rank, step = (int(settings[name]) if name in settings else None for name in ("rank", "step"))
    return _Request(list(paths), settings.get("run", ""), rank, step, flags)


def _names_meant_by(word: str, contents: Contents, with_everything: bool) -> list[str]:
    """`trainer.model` is saved as `model` or inside `trainer`, and a function's `model` may be `recovered_model`."""
    saved = set(contents.names(with_everything)).union(*(entry.small_names for entry in contents.entries))
    last, first = word.rpartition(".")[2], word.partition(".")[0]
    if first != last and first in saved:
        return [first]
    return [name for name in (last, RECOVERED + last) if name in saved and contents.ways(name, with_everything)]


def _longer_attempt(name: str, runs: list[_RunContents]) -> tuple[KeptRun, int] | None:
    """The run and attempt with the longest work on that name, if that is much longer than the latest."""
    found = [
        (seconds, run, attempt, any(name in entry.bound for entry in contents.entries))
        for run, contents in runs
        if name not in run.discarded
        for attempt, seconds in contents.attempts(name).items()
    ]
    longer = [
        (seconds, run, attempt)
        for seconds, run, attempt, was_recovered in found[1:]
        if seconds > max(2 * found[0][0], 1) and (run is found[0][1] or not was_recovered)
    ]
    return max(longer, key=lambda candidate: candidate[0])[1:] if longer else None


def _await_and_fetch(run: KeptRun, names: list[str], fetch: Callable[[KeptRun, str], None]) -> None:
    """Waits for ranks that are still saving, and fetches from the run's nodes until one save has all that is needed."""
    if run.job is None or run.job.was_deleted() or run.job.is_running():
        return
    if (folder := _core.SaveFolder(run.job)).is_being_written():
        print(f"Waiting for the ranks of {run.label}, which are still saving.", flush=True)
        wait_for_saves(folder)
    for node in run.unfetched_nodes():
        if not run.lacks_anything(names):
            return
        fetch(run, node)
