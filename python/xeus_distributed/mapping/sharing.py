"""The steps of one map, which every rank goes through together."""

from __future__ import annotations

import array
import contextlib
import contextvars
import functools
import operator
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _core
from ..common import notices
from ..transfer.fingerprints import exact
from ..transfer.garbage import collection_paused
from . import bar, identity, outcome, resuming, stored_maps
from .alone import Alone
from .choosing import Chooser, Unclear
from .draws import Draws
from .items import Items
from .journal import Journal
from .team import Excused, Repeats, Team, of_rank, resumed_work
from .working import Worker, batches_of

_NO_STORE = "resume= names a run, but this cell has no store to look for it in"
_is_inside_a_map = contextvars.ContextVar("is_inside_a_map", default=False)


def run(function: Any, items: Any, batch_size: Any, resume: bool | str, errors: str) -> Any:
    if not callable(function):
        raise TypeError(f"map takes the function first, and then the items; it got a {type(function).__name__} first")
    if errors not in ("raise", "keep"):
        raise ValueError(f'errors= is "raise" or "keep", not {errors!r}')
    if batch_size is not None and (batch_size := operator.index(batch_size)) < 1:
        raise ValueError(f"batch_size= is at least 1, not {batch_size}")
    team = (None if _is_inside_a_map.get() else of_rank()) or Alone(identity.name_of(function))
    token = _is_inside_a_map.set(True)
    try:
        with contextlib.closing(_Map(team, function, Items(items), batch_size)) as shared:
            return shared.run(resume if isinstance(resume, str) else bool(resume or resumed_work()), errors == "keep")
    finally:
        _is_inside_a_map.reset(token)


class _Plan(NamedTuple):
    """What the first rank decides before the work, and tells the others."""

    missing: list[tuple[int, int]]
    """Where each stretch of items without a result starts and stops."""
    note: str = ""
    needless: str = ""
    """The name of an earlier map whose batches go at once: this one has them all, or they are wrong."""
    outdated: str = ""
    """The name of an earlier map that is of no more use once this one has succeeded."""
    refusal: str = ""
    taken_from: str = ""
    """The name of the map whose results this one has taken."""
    drawn: Sequence[str] = ()
    """The names of the random generators that that map drew from."""


class _Map:
    """One rank's part in one map. The first rank measures the function, and each node's leader joins the results."""

    def __init__(self, team: Team, function: Callable[..., Any], items: Items, batch_size: int | None) -> None:
        self._team, self._function, self._items, self._batch_size = team, function, items, batch_size
        self._journal = Journal(team, team.maps.count)
        team.maps.count += 1
        team.on_received = self._journal.add_from
        self._note: identity.Note | None = None
        self._generators: dict[str, Any] = {}
        self._as_left: identity.State = {}

    def close(self) -> None:
        self._team.on_received = lambda sender, content: None
        self._journal.close()

    def run(self, resume: bool | str, keeps_errors: bool) -> Any:
        team, count, digests = self._team, self._items.count, self._items.digests()
        options = f"batch_size={self._batch_size}, resume={resume!r}, errors={'keep' if keeps_errors else 'raise'}"
        own_facts = {"node": team.node, "count": count, "digest": _core.hash_bytes(digests), "options": options}
        everyone = team.meet(own_facts, is_opening=True)
        _check_that_they_agree(everyone)
        if not count:
            return []
        leaders = {facts["node"]: rank for rank, facts in sorted(everyone.items(), reverse=True)}
        neighbours = [rank for rank, facts in everyone.items() if facts["node"] == team.node]
        self._journal.other_nodes = [rank for node, rank in leaders.items() if node != team.node]
        is_first, is_leader = team.rank == min(everyone), team.rank == leaders[team.node]
        if not is_first and team.stores():
            with collection_paused():
                self._generators = exact.generators_of(self._function, self._further_inputs())
        plan = _Plan(**team.meet(self._plan(digests, resume)._asdict() if is_first else {})[min(everyone)])
        if is_leader and plan.note:
            self._journal.write_note(plan.note)
            _drop_earlier(team, self._journal, plan.needless)
        if plan.refusal:
            team.meet({})
            raise ValueError(plan.refusal)
        taken_over = count - sum(stop - start for start, stop in plan.missing)
        draws = Draws(self._generators)
        draws.branch(plan.drawn, plan.taken_from)
        worker = Worker(self._function, self._items, digests, self._batch_size, self._journal, draws)
        batches = batches_of(plan.missing, self._batch_size or 1)
        with bar.shown(team, count, taken_over) if is_first else contextlib.nullcontext():
            try:
                worker.work(team, batches, len(everyone), may_give_up=not taken_over)
            finally:
                self._note_use()
            written = team.meet({"paths": self._journal.paths(), "is_stored": self._journal.is_stored})
        # What other nodes passed on has all come by now, and may be in files that were opened during the wait.
        paths = [*self._journal.paths(), *(path for rank in neighbours[1:] for path in written[rank]["paths"])]
        kept_in = team.run if all(facts["is_stored"] for facts in written.values()) else ""
        file, is_complete = outcome.write(paths, self._items, keeps_errors, kept_in) if is_leader else (None, False)
        path = team.meet({"path": file and file.path})[leaders[team.node]]["path"]
        try:
            result = outcome.read(path)
        finally:
            team.meet({})
        self._tell_later_maps(digests, is_complete, is_all_taken=not plan.missing)
        if is_complete:
            team.maps.with_failures.discard(self._journal.name)
        # With resume=on, a later session takes the finished map over too.
        if is_complete and resumed_work() is None:
            team.when_delivered(functools.partial(_drop_both, team, self._journal, plan.outdated))
        return result

    def _plan(self, digests: array.array[int], resume: bool | str) -> _Plan:
        team, everything = self._team, [(0, len(digests))]
        if not team.stores():
            return _Plan([], refusal=_NO_STORE) if isinstance(resume, str) else _Plan(everything)
        note = self._note = self._measure(digests, resume)
        if not (resume or team.attempt or isinstance(resume, str)):
            return _Plan(everything, note.text())
        for excused in team.maps.excused:
            varying = [label for label in excused.inputs if label in note.varying]
            if varying and (excused.resume, excused.function) == (resume, note.name):
                refusal = (
                    f'resume="{resume}": {varying[0]} differs among the maps of this cell, and an earlier one of them '
                    f"took that run's results for another {varying[0]}. Its results are wrong; use resume=True"
                )
                return _Plan([], note.text(), needless=excused.name, refusal=refusal)
        chooser = Chooser(team, note, digests)
        try:
            if isinstance(resume, str):
                earlier = chooser.of_named_run(resume)
            else:
                earlier = chooser.of_any_run() if resume else chooser.of_own_run()
        except Unclear as error:
            return _Plan([], refusal=str(error))
        if earlier is None:
            return _Plan(everything, note.text())
        has_result, left, drawn = resuming.take_over(earlier, digests, self._journal)
        taken, is_same = has_result.count(1), not chooser.differences(earlier)
        although = "" if is_same else f", although {chooser.why_not(earlier)}"
        notices.say(f"map took over {taken} of its {len(digests)} results from {earlier.run}{although}")
        if is_same and earlier.note is not None:
            note.add_states(earlier.note.states)
        elif isinstance(resume, str) and earlier.note is not None:
            values = [label for label in earlier.note.differences(note.states[0]) if not label.startswith(exact.CODE)]
            team.maps.excused.append(Excused(self._journal.name, resume, note.name, values))
        missing = [match.span() for match in re.finditer(b"\0+", has_result)]
        plan = _Plan(missing, note.text(), taken_from=earlier.name, drawn=drawn)
        if is_same and not left and self._journal.is_stored:
            return plan._replace(needless=earlier.name)
        # A few results that are left over are those of items that the user has corrected since.
        return plan._replace(outdated=earlier.name if left <= min(len(digests) - taken, taken) else "")

    def _measure(self, digests: array.array[int], resume: bool | str) -> identity.Note:
        team = self._team
        state, self._generators = identity.read(self._function, self._further_inputs())
        settings = team.settings(resume)
        team.maps.with_failures.add(self._journal.name)
        return identity.Note(
            team.run,
            team.maps.cell,
            identity.digest(os.fsencode("" if resumed_work() else team.directory())),
            identity.digest(exact.ExactReader(keeps_code_inside=True).digest_of(settings).contents) if settings else "",
            self._batch_size is not None,
            identity.name_of(self._function),
            [state],
            team.maps.repeats.setdefault(self._key_of(state), Repeats()).count(digests),
            team.maps.varying_with(state),
        )

    def _further_inputs(self) -> list[exact.Input]:
        return [*self._items.inputs(), *identity.surroundings(self._team)]

    def _key_of(self, state: identity.State) -> int:
        return hash((*identity.own_part_of(state).values(), self._batch_size is None))

    def _tell_later_maps(self, digests: array.array[int], is_complete: bool, is_all_taken: bool) -> None:
        if (note := self._note) is None:
            return
        maps, as_found = self._team.maps, note.states[0]
        repeats = maps.repeats[self._key_of(self._as_left)] = maps.repeats[self._key_of(as_found)]
        repeats.add(digests, is_complete)
        if not is_all_taken:
            return
        for label, after in self._as_left.items():
            if (before := as_found.get(label, after)) != after:
                seen = {state[label] for state in note.states if label in state}
                maps.stands_for[label, after] = seen | maps.stands_for.get((label, before), set())

    def _note_use(self) -> None:
        """Adds the function's state after the work to the note.

        Use changes a counter, a generator or a tokenizer, and a later map must still know the function as the same.
        """
        if self._note is not None:
            self._as_left, _ = identity.read(self._function, self._further_inputs())
            self._note.add_states([self._as_left])
            if len(self._note.states) > 1:
                self._journal.write_note(self._note.text())


def _drop_earlier(team: Team, journal: Journal, name: str) -> None:
    if name:
        is_of_this_run = name.partition("/")[0] == journal.name.partition("/")[0]
        stored_maps.drop(team.stores(), name, keeps_note=not is_of_this_run)


def _drop_both(team: Team, journal: Journal, earlier: str) -> None:
    _drop_earlier(team, journal, earlier)
    journal.drop()


def _check_that_they_agree(everyone: dict[int, dict[str, Any]]) -> None:
    first, expected = min(everyone.items())
    for rank, facts in everyone.items():
        if facts["options"] != expected["options"]:
            raise ValueError(
                f"rank {first} called map with {expected['options']}, and rank {rank} with {facts['options']}"
            )
    if others := [rank for rank, facts in everyone.items() if facts["digest"] != expected["digest"]]:
        count = everyone[others[0]]["count"]
        how = "others, or in another order" if count == expected["count"] else count
        raise ValueError(
            f"rank {first} called map with {expected['count']} items, and rank {', '.join(map(str, others[:10]))} with "
            f"{how}. Every rank has to pass all the items; map shares them out itself"
        )
