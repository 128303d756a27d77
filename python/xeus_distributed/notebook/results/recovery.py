"""`%distributed recover`: finds the run that has a name, among this kernel's and then among its folder's."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from IPython.core.error import UsageError

from ... import _core
from ...common import notices
from ...common.stores import wait_for_saves
from . import advice
from .binding import Binder
from .kept_run import KeptRun, notes_of
from .restoring import Restoring
from .unbound import Unbound

_RUNS_IN_MEMORY = 20


class _Request(NamedTuple):
    names: list[str]
    run: str
    rank: int | None
    step: int | None
    flags: set[str]


class Recovery:
    def __init__(self, namespace: dict[str, Any], binder: Binder, store: Callable[[], _core.JobStore]) -> None:
        self._namespace, self._binder, self._store = namespace, binder, store
        self._unsettled: list[Unbound] = []
        self._runs: dict[str, KeptRun] = {}
        """By id, those that this kernel has run, attached to or recovered from. The latest is last."""
        self._discarded: dict[str, set[str]] = {}
        self._bound: set[str] = set()
        """The ids of the runs that left this kernel nothing but their bound results."""

    def hold(self, unbound: Unbound) -> Unbound:
        """Takes the cell's results, so that whatever goes wrong afterwards leaves them to `recover`."""
        self._settle_all()
        self._unsettled.append(unbound)
        return unbound

    def settle(self, unbound: Unbound) -> list[str]:
        """Keeps what has not been bound. Returns the lines that say so."""
        run, outcome = unbound.run, unbound.outcome
        run.task_count = len(outcome.tasks)
        copies = unbound.keep_the_rest()
        self._unsettled = [one for one in self._unsettled if one is not unbound]
        if not outcome.tasks or (run.job is None and not copies):
            has_lost_work = outcome.error is not None and outcome.had_work_to_lose and not run.bound
            return ["Nothing was saved."] if has_lost_work else []
        for line in advice.on_replaced([one for one in copies if one.reason == "replaced"], unbound.options.push):
            notices.say(line)
        lines = advice.on_the_rest(unbound, [one for one in copies if one.reason != "replaced"])
        if run.names() or (outcome.was_cut_off and run.unfetched_nodes()):
            self._remember(run)
            lines += self._on_longer_runs(run)
        else:
            self._bound.add(run.notes["id"])
        if outcome.is_whole and not outcome.was_cut_off:
            run.mark_if_collected()
        # Looking through the store takes a moment, so runs that added little to it seldom do.
        is_small = not copies and not run.bound and max(one.duration for one in outcome.tasks) < 10
        if unbound.store is not None and run.job is not None and (not is_small or run.notes["id"].endswith("0")):
            _core.keep_within_budget(unbound.store)
        return lines

    def _remember(self, run: KeptRun) -> None:
        self._runs.pop(run.notes["id"], None)
        self._runs[run.notes["id"]] = run
        # What is on the disk can be loaded again, and must not pile up in memory.
        for older in list(self._runs.values())[:-1]:
            older.free_memory()
        on_disk = [
            name for name, one in self._runs.items() if one.job is not None and not one.notes["options"].get("store")
        ]
        for name in on_disk[:-_RUNS_IN_MEMORY]:
            del self._runs[name]

    def _on_longer_runs(self, run: KeptRun) -> list[str]:
        found = ((name, _earlier(name, list(reversed(self._runs.values())))) for name in run.names())
        return [
            f"The `{name}` from {one[0].label}{' before a restart' * (one[0] is run)} is kept too: "
            f"%distributed recover --earlier {name}"
            for name, one in found
            if one is not None
        ]

    def _settle_all(self) -> None:
        for unbound in list(self._unsettled):
            self.settle(unbound)

    def has(self, name: str) -> bool:
        self._settle_all()
        return any(name in run.names() for run in self._runs.values())

    def describe(self) -> str:
        self._settle_all()
        names = dict.fromkeys(name for run in self._runs.values() for name in run.names())
        return f"Saved for %distributed recover: {', '.join(names)}\n" if names else ""

    def _candidates(self) -> Iterator[KeptRun]:
        """The latest first. The store is read only if this kernel's own runs do not have what is wanted."""
        for run_id, run in list(self._runs.items()):
            # A job whose name was used again is found anew, under its number.
            if run.job is not None and run.job.was_deleted() and not any(one.opener for one in run.in_memory):
                del self._runs[run_id]
        yield from reversed(list(self._runs.values()))
        found = []
        with contextlib.suppress(_core.Refusal):
            store = self._store()
            for name in store.names():
                with contextlib.suppress(_core.Refusal, ValueError):
                    notes = notes_of(job := store.open(name))
                    is_new = notes["id"] not in self._runs and notes["id"] not in self._bound
                    if is_new and notes["folder"] == os.getcwd() and not job.is_running():
                        found.append((job.started_at(), notes, job))
        for _, notes, job in sorted(found, key=lambda one: one[0], reverse=True):
            run = KeptRun(notes, job)
            run.discarded = self._discarded.get(notes["id"], set())
            yield run

    def run_command(self, words: list[str], fetch: Callable[[KeptRun, str], None]) -> None:
        """`fetch` brings a run's saves from one of its nodes."""
        self._settle_all()
        request = _read(words)
        runs = iter([self._named(request.run)]) if request.run else self._candidates()
        if "--discard" in request.flags:
            return self._discard(list(runs), request.names)
        wanted, seen = dict.fromkeys(request.names), list[KeptRun]()
        for run in runs:
            _complete(run, list(wanted), fetch)
            seen.append(run)
            has = run.names(with_autosaves=bool(request.run))
            if (names := [name for name in wanted or has if name in has]) and "--earlier" not in request.flags:
                self._restore(run, {name: run.attempts(name)[0][0] for name in names}, request)
                if not (wanted := dict.fromkeys(name for name in wanted if name not in names)):
                    return None
            elif run.damage:
                print(*run.damage, sep="\n")
        known = list(dict.fromkeys(name for run in seen for name in run.names(with_autosaves=bool(request.run))))
        if "--earlier" in request.flags:
            longer = {name: one for name in wanted or known if (one := _earlier(name, seen)) is not None}
            for name, (run, attempt) in longer.items():
                self._restore(run, {name: attempt}, request, is_latest=False)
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

    def _named(self, name: str) -> KeptRun:
        known = (one for one in self._runs.values() if one.job is not None and not one.job.was_deleted())
        if run := next((one for one in known if one.job is not None and one.job.name == name), None):
            run.discarded = set()
            return run
        job = self._store().open(name)
        return KeptRun(notes_of(job), job)

    def _restore(self, run: KeptRun, attempts: dict[str, int], request: _Request, is_latest: bool = True) -> None:
        if is_latest and run.notes["id"] not in self._runs:
            self._remember(run)
        for attempt in dict.fromkeys(attempts.values()):
            names = [name for name in attempts if attempts[name] == attempt]
            for line in Restoring(self._namespace, self._binder, run, attempt, request.rank, request.step).bind(names):
                print(_core.printable(line))

    def _discard(self, runs: list[KeptRun], names: list[str]) -> None:
        """What is on the disk stays there, for `run=` and for other kernels."""
        for run in runs:
            run.discarded.update(names or run.names(with_autosaves=True))
            run.in_memory = [one for one in run.in_memory if not run.discarded.issuperset(one.names)]
            run.free_memory()
            self._discarded[run.notes["id"]] = run.discarded


def _read(words: list[str]) -> _Request:
    flags = {word for word in words if word in ("--earlier", "--discard")}
    settings = dict(word.split("=", 1) for word in words if "=" in word)
    if unknown := settings.keys() - {"run", "rank", "step"} or [
        one for one in words if one[0] == "-" and one not in flags
    ]:
        raise UsageError(
            f"recover does not take {min(unknown)}; it takes names, run=, rank=, step=, --earlier and --discard"
        )
    if not all(settings.get(name, "0").isdecimal() for name in ("rank", "step")) or not settings.get("run", "any"):
        raise UsageError("recover needs a number after rank= and step=, and a run's name after run=")
    paths = (name for word in words if word not in flags and "=" not in word for name in word.split(",") if name)
    rank, step = (int(settings[name]) if name in settings else None for name in ("rank", "step"))
    return _Request([path.rpartition(".")[2] for path in paths], settings.get("run", ""), rank, step, flags)


def _earlier(name: str, runs: list[KeptRun]) -> tuple[KeptRun, int] | None:
    """The run and attempt with the longest work on that name, if that is much longer than the latest."""
    found = [(seconds, run, attempt) for run in runs if name in run.names() for attempt, seconds in run.attempts(name)]
    longer = [
        one
        for one in found[1:]
        if one[0] > max(2 * found[0][0], 1) and (one[1] is found[0][1] or name not in one[1].recovered)
    ]
    return max(longer, key=lambda one: one[0])[1:] if longer else None


def _complete(run: KeptRun, names: list[str], fetch: Callable[[KeptRun, str], None]) -> None:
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
