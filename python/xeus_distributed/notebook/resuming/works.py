"""Decides whether a cell goes on with earlier work, starts anew, or is refused."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from IPython.core.error import UsageError

from ... import _core
from ...common import notices, stores
from ...common.cell_format import Resuming, RunPlace, WorkNotes
from ...resuming import file_history, shared_files
from ...resuming.errors import ResumeError
from ...resuming.shelf import label_of
from ...resuming.state.draws import Draws
from ...resuming.state.draws import read as read_draws
from ...resuming.state.rewinding import Start
from ...resuming.state.walk import Scope
from ..left_out import LeftOut
from ..text.body import Body
from . import inputs, weights
from .clearing import hold_back_later_work, undo_lost_runs
from .earlier_work import EarlierWork, earlier_work
from .inputs import Inputs
from .partial_cells import PartialCells
from .times import Times

_NAMED_INPUTS = 5
_ALIKE = 0.75
_CODE = "the cell's code"
_OPTUNA = (
    "resume=on cannot go on with Optuna's trials, since a later session would suggest other values for them. Leave it "
    "out, and keep the finished trials with create_study(storage=..., load_if_exists=True). Or suggest the values "
    "in the notebook, and sweep over those"
)


@dataclasses.dataclass
class Work:
    """What this kernel knows of work that one of its cells has run."""

    notes: WorkNotes
    key: str
    """A secret that follows from the inputs, for the digests of the cell's maps."""
    first: Inputs
    draws: Draws = dataclasses.field(default_factory=read_draws)
    """The notebook's generators as the work began."""
    earlier_starts: list[float] = dataclasses.field(default_factory=list)
    left: Inputs | None = None
    """The inputs as the unfinished cell left them."""
    start: Start | None = None
    replaced: dict[str, tuple[Any, int]] = dataclasses.field(default_factory=dict)
    """The inputs that partial results have replaced, each with the id of the result."""
    is_finished: bool = False
    call: tuple[int, str] = (0, "")
    """The number of the notebook's cell that last made the call, and the digest of its arguments."""


class Works:
    """The cells with `resume=on` or `stop_after=` of one kernel."""

    def __init__(self, values: dict[str, Any], text_of_running_cell: Callable[[], str]) -> None:
        self._values, self._text_of_running_cell, self._began_at = values, text_of_running_cell, time.time()
        self._own: dict[str, Work] = {}
        self._partial_cells = PartialCells()

    def plan(
        self, body: Body, options: _core.Options, place: RunPlace, more_inputs: Mapping[str, Any], began_at: float
    ) -> tuple[Resuming, Work | None]:
        """Raises `UsageError` if an earlier run of the cell did other work. Adds the work to the new run's notes."""
        deadline = None if options.stop_after is None else began_at + 3600 * options.stop_after
        plan = Resuming(
            work="",
            key="",
            earlier_store=options.read_only_store,
            is_always=options.resumes_always,
            why_anew="",
            how_to_start_again="",
            minutes=options.autosave,
            deadline=deadline,
            session_began_at=self._began_at,
        )
        if not options.resume:
            return plan, None
        cell = _digest_of(body)
        if not place["store"]:
            raise UsageError("resume=on needs a store; give store= a folder")
        if self._partial_cells.come_before(cell):
            notices.say(
                "resume=on: this cell takes no resume points, since stop_after= has left an earlier one partial. "
                "If you have edited or deleted that one, restart the kernel and run all cells"
            )
            place["notes"]["after_partial"] = cell
            undo_lost_runs(cell, [], None, options, place, self._began_at)
            return plan, None
        if options.read_only_store:
            notices.say(f"{options.read_only_store} is read-only, so this run is stored in {place['store']}")
        found = everything = earlier_work(options, place)
        starts = [start for candidate in found if candidate.notes["cell"] == cell for start in candidate.starts]
        now = inputs.read(self._values, body, options, more_inputs, Times(starts))
        if now.has_trial:
            raise UsageError(_OPTUNA)
        call = getattr(stores.running_shell(), "execution_count", 0), now.of_arguments(cell)
        # One cell may make the same call again, for another round or replicate.
        repeats = sum(own.is_finished and own.call == call for own in self._own.values())
        arguments = call[1] and f"{call[1]} {repeats}"
        found = [candidate for candidate in found if candidate.notes["arguments"] == arguments]
        caller = _hint_at(self._text_of_running_cell()) if arguments else ""
        earlier, work, plan["why_anew"] = self._choose(body, now, arguments, caller, found, options)
        if work is None:
            salt = os.urandom(16).hex()
            key = now.seal(now.digests, salt)
            # A failed attempt may have left a model in another mode than Run All will.
            lasting = now if all(own.is_finished for own in self._own.values()) else now._replace(modes={})
            notes = WorkNotes(
                work=salt,
                began_at=began_at,
                cell=cell,
                arguments=arguments,
                caller=caller,
                store="",
                session=0,
                seal=_digest_of_key(key),
                hints=now.hints(salt),
                optional_hints=lasting.optional_hints(salt),
                weights=now.weights,
                generator=now.generator,
            )
            work = Work(notes, key.hex(), now)
        undo_lost_runs(cell, found, earlier, options, place, self._began_at)
        # A cell that trains again in this kernel stands where its finished work did.
        done = earlier or next((other for other in found if other.notes["cell"] == cell and other.is_finished), None)
        if done is not None and done.is_finished:
            hold_back_later_work(done, everything, options, place)
        if earlier is not None and not any(map(stores.unfetched_nodes, earlier.runs)):
            replaces_missing = bool(options.read_only_store) or options.resumes_always
            name, is_sweep = label_of(earlier.notes["work"]), bool(place["notes"]["trials"])
            shared_files.put_back(earlier.runs, name, is_sweep, earlier.is_finished, replaces_missing)
        work.draws.put_back()
        if options.split:
            self._rewind(work, earlier, body)
        self._own[work.notes["work"]], work.is_finished, work.call = work, False, call
        work.earlier_starts = [*starts, time.time()]
        place["notes"]["resume"] = {**work.notes, "store": place["store"], "session": self._began_at}
        again = (
            earlier.how_to_start_again
            if earlier
            else f"To start from the beginning, run %distributed forget {place['name']}"
        )
        return {**plan, "work": work.notes["work"], "key": work.key, "how_to_start_again": again}, work

    def _choose(
        self, body: Body, now: Inputs, arguments: str, caller: str, found: list[EarlierWork], options: _core.Options
    ) -> tuple[EarlierWork | None, Work | None, str]:
        """Two cells may have one text, as `trainer.train()` is, so any work that fits comes before a refusal."""
        cell, refusal = _digest_of(body), None
        for earlier in found:
            if (own := self._own.get(earlier.notes["work"])) is not None:
                own.is_finished |= earlier.is_finished
        alike = [own for own in self._own.values() if (own.notes["cell"], own.notes["arguments"]) == (cell, arguments)]
        has_finished = any(own.is_finished for own in alike)
        done_here = [known for known in alike if known.is_finished and not _compare(known.notes, known, now)[1]]
        for earlier, work, differences in self._by_fit(cell, now, caller, found):
            if differences and options.resumes_always:
                notices.say(f"resume=always: this has changed since the first run: {_listed(differences)}")
                differences.clear()
            # A cell that runs a second time trains again, and another cell that makes the same call has its own work.
            is_repeat = any(caller == known.notes["caller"] or caller != earlier.notes["caller"] for known in done_here)
            if not differences and not (earlier.is_finished and is_repeat):
                if running := [run.name for run in earlier.runs if run.is_running()]:
                    raise UsageError(f"resume=on: the run {running[0]} is still doing this work")
                name = earlier.runs[-1].name
                if earlier.has_batches:
                    return earlier, work, f"the cell runs from its top, and takes over the batches of the run {name}"
                return earlier, work, f"the cell runs from its top, since the run {name} has left no resume point"
            if differences and not refusal and not (earlier.is_finished and has_finished):
                may_be_later_cell = cell in self._partial_cells and options.stop_after is not None
                refusal = (_left_out if may_be_later_cell else _refusal)(earlier, differences)
        if not (refusal or has_finished):
            for earlier in found:
                if earlier.has_points and not earlier.is_finished and _is_edit_of(earlier, body):
                    refusal = refusal or _refusal(earlier, [_CODE])
        if refusal:
            raise refusal
        for own in reversed(self._own.values()):
            if own.notes["cell"] == cell and own.left is not None and not _compare(own.notes, own, now)[1]:
                return None, own, "the stopped run has left no resume point, so the cell starts from the beginning"
        if has_finished:
            return None, None, "this kernel has finished a cell with this text, so this one trains again"
        if any(run.words_in("dropped") for earlier in found if earlier.notes["cell"] == cell for run in earlier.runs):
            return None, None, "the store has deleted the cell's results for room, so it trains again; see store_limit="
        return None, None, "there is no earlier run to go on from, so the cell starts from the beginning"

    def _by_fit(
        self, cell: str, now: Inputs, caller: str, found: list[EarlierWork]
    ) -> list[tuple[EarlierWork, Work, list[str]]]:
        """The work that the cell might go on with, each with the inputs that differ. The latest wins a tie."""
        fits = []
        for earlier in found:
            own = self._own.get(earlier.notes["work"])
            if earlier.notes["cell"] == cell and earlier.has_points and not (own is not None and own.is_finished):
                fits.append((earlier, *_compare(earlier.notes, own, now)))
        return sorted(fits, key=lambda fit: (len(fit[2]), fit[0].notes["caller"] != caller))

    def _rewind(self, work: Work, earlier: EarlierWork | None, body: Body) -> None:
        if work.start is not None:
            try:
                work.start.rewind(has_point=earlier is not None)
            except ResumeError as error:
                raise UsageError(
                    f"resume=on cannot go on in this kernel: {error}. Restart it, and run all cells"
                ) from None
        for other in self._own.values():
            if other.notes["cell"] == work.notes["cell"]:
                other.start = None
        usage = body.usage
        work.start = Start(
            Scope(self._values, None, {*usage.reads, *usage.of_functions} - (usage.assigned - set(usage.reads)))
        )

    def note_end(
        self, work: Work | None, body: Body, options: _core.Options, has_failed: bool, is_partial: bool
    ) -> None:
        """For a cell that ran in the foreground."""
        if is_partial:
            self._partial_cells.add(_digest_of(body))
        elif not has_failed:
            self._partial_cells.discard(_digest_of(body))
        if work is None:
            return
        work.is_finished = not (has_failed or is_partial)
        if work.is_finished:
            work.start, work.left, work.replaced = None, None, {}
            return
        work.left = inputs.read(self._values, body, options, {}, Times(work.earlier_starts))
        if work.start is not None:
            work.start.note_end()

    def note_attached(self, job: _core.Job, is_partial: bool) -> None:
        """For a background job whose results the notebook has got."""
        notes = json.loads(job.notes())["run"]
        cell = notes["resume"]["cell"] if "resume" in notes else job.name
        (self._partial_cells.add if is_partial else self._partial_cells.discard)(cell)

    @contextlib.contextmanager
    def without_partial_results(self, body: Body) -> Iterator[None]:
        """In the block, the notebook has the inputs that a partial run on ranks has replaced with its results."""
        values, cell = self._values, _digest_of(body)
        of_cell = [work for work in self._own.values() if work.notes["cell"] == cell]
        inputs = {
            name: old
            for work in of_cell
            for name, (old, result) in work.replaced.items()
            if id(values.get(name)) == result
        }
        partial = {name: values[name] for name in inputs}
        values.update(inputs)
        before = {name: value for name, value in values.items() if name.isidentifier() and not name.startswith("_")}
        try:
            yield
        finally:
            values.update((name, value) for name, value in partial.items() if values.get(name) is inputs[name])
            for work in self._own.values():
                if work.notes["cell"] == cell and not work.is_finished:
                    changed = (name for name, value in before.items() if values.get(name) is not value)
                    work.replaced = {name: (before[name], id(values.get(name))) for name in changed}


def _digest_of(body: Body) -> str:
    return hashlib.sha256(inputs.text_of(body).encode(errors="replace")).hexdigest()[:32]


def _hint_at(text: str) -> str:
    """Is too short to give away a password in the text."""
    return hashlib.sha256("".join(text.split()).encode(errors="replace")).hexdigest()[:3]


def _digest_of_key(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()[:32]


def _compare(notes: WorkNotes, own: Work | None, now: Inputs) -> tuple[Work, list[str]]:
    """Also returns the inputs that differ. In the kernel that ran the work, they may be as the run left them."""
    if own is not None:
        states = [own.first, *filter(None, [own.left])]

        def is_as_in(state: Inputs, label: str) -> bool:
            has_other_weights = _has_other_weights(now, label, state.weights.get(label, []), state.generator)
            return state.digests.get(label) == now.digests.get(label) and not has_other_weights

        differences = [label for label in own.first.digests if not any(is_as_in(state, label) for state in states)]
        for label, digest in now.optional.items():
            if label not in differences and all(state.optional.get(label, digest) != digest for state in states):
                differences.append(label)
        return own, differences + _other_seed([state.generator for state in states], now)
    key, hints = now.seal(notes["hints"], notes["work"]), now.hints(notes["work"])
    differences = [label for label, hint in notes["hints"].items() if hints.get(label) != hint]
    if not differences and _digest_of_key(key) != notes["seal"]:
        differences = ["one of the cell's inputs"]
    differences += (
        label
        for label, hint in now.optional_hints(notes["work"]).items()
        if label not in differences and notes["optional_hints"].get(label, hint) != hint
    )
    generator = notes["generator"] and weights.Generator(*notes["generator"])
    differences += (
        f"the weights in {label}"
        for label, samples in notes["weights"].items()
        if label not in differences
        and _has_other_weights(now, label, [weights.Weight(*sample) for sample in samples], generator)
    )
    return Work(notes, key.hex(), now), differences + _other_seed([generator], now)


def _has_other_weights(
    now: Inputs, label: str, first: list[weights.Weight], generator: weights.Generator | None
) -> bool:
    repeated_draws = generator.draws if generator is not None and generator == now.generator else 0
    return weights.are_other(first, now.weights.get(label, []), repeated_draws)


def _other_seed(generators: list[weights.Generator | None], now: Inputs) -> list[str]:
    """Seeds differ only if both sides have one, since a kernel may have a seed merely from an earlier cell."""
    differs = now.generator is not None and all(first and first.seed != now.generator.seed for first in generators)
    return ["torch's seed"] if differs else []


def _is_edit_of(earlier: EarlierWork, body: Body) -> bool:
    words: list[str] = json.loads(earlier.runs[-1].notes())["run"].get("text", "").split()
    return difflib.SequenceMatcher(None, words, body.text.split(), autojunk=False).ratio() > _ALIKE


def _listed(differences: list[str]) -> str:
    more = len(differences) - _NAMED_INPUTS
    return ", ".join(differences[:_NAMED_INPUTS]) + (f" and {more} more" if more > 0 else "")


def _files_left_by(earlier: EarlierWork) -> list[str]:
    """The latest first."""
    paths = filter(os.path.isfile, file_history.FileHistory(earlier.runs, os.getcwd()).events)
    return [os.path.relpath(path) for path in sorted(paths, key=os.path.getmtime, reverse=True)]


def _left_out(earlier: EarlierWork, differences: list[str]) -> UsageError:
    """Nothing tells a cell that runs again from a later one with its code, whose error would end Run All."""
    return LeftOut(
        f"resume=on: this cell has not run. It has the code of the one that stop_after= has left partial, but this has "
        f"changed: {_listed(differences)}. A later cell runs once that one has finished. If this is the same cell, "
        f"undo the change. {earlier.how_to_start_again}"
    )


def _refusal(earlier: EarlierWork, differences: list[str]) -> UsageError:
    named = _listed(differences)
    cures = "Make it as it was"
    if differences != [_CODE]:
        cures += ": what is drawn at random needs a seed, and a list from a set needs sorted(). "
        if written := _files_left_by(earlier):
            cures += f"If a cell above loads what that run wrote ({_listed(written)}), leave the loading out. "
        cures += "If the change does not matter to the training, write resume=always"
    return UsageError(
        f"resume=on cannot go on with the run {earlier.runs[-1].name}, since this has changed: {named}. "
        f"{cures}. {earlier.how_to_start_again}"
    )
