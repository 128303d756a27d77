"""Follows one cell through its loops, and decides at each turn whether to save, to stop or to skip."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Set
from types import CodeType, FunctionType, MethodType
from typing import Any

from ..common import decorated, interrupts, notices
from ..common.cell_format import Resuming, RunPlace
from ..common.kinds import instance_of
from ..mapping import team as map_teams
from ..transfer import sources
from . import rewriting
from .errors import SORT_THEM, CannotSave, GraphIsGone, ResumeError
from .fetches import FetchLog
from .file_history import EventList
from .files import Files, Progress
from .keeper import Keeper
from .liveness import Liveness
from .loops import Abandoned, Loop, Site, State
from .pace import Pace
from .patches import Patches
from .points import Point
from .read_files import ReadFiles
from .state import draws, orders
from .state.kinds import is_users_function
from .state.walk import Scope
from .stop_line import StopLine, has_any_stopped
from .team import Folder, Team

_LONGEST_WITHOUT_QUESTION = 1
_MOST_TURNS_BEFORE_DEADLINE = 10
_MOST_VAIN_POINTS = 3


class Course:
    """A context manager for the cell's code, which must have been rewritten with `rewriter`.

    A step here is a backward pass or a step of an optimizer. Ranks count them alike, and ask each other before they
    save or stop, so all do so at the same turn.
    """

    def __init__(self, plan: Resuming, place: RunPlace, folder: Folder, team: Team) -> None:
        self._plan, self._place, self._folder, self._team = plan, place, folder, team
        self._pace, self.patches = Pace(plan["minutes"], plan["deadline"]), Patches(self)
        self._work = map_teams.ResumedWork(plan, place["store"], place["notes"]["id"], folder.path)
        self.keeper: Keeper | None = None
        self._files: Files | None = None
        """Follows the files of a cell that builds on partial results, and so has no keeper."""
        self._stop_line: StopLine | None = None
        self.loops: list[Loop] = []
        self._comprehended: list[Any] = []
        """What the running comprehensions go over."""
        self.steps = self._updates = 0
        self._entries: collections.Counter[str] = collections.Counter()
        self._serials = itertools.count()
        self._copies: dict[CodeType, CodeType | None] = {}
        self._owner: tuple[int, int] | None = None
        self._is_between_updates, self._is_in_update = True, False
        self._stop_after_step: int | None = None
        self._has_last_point = False
        self._tried: set[str] = set()
        self._said: set[str] = set()
        self._saves = bool(plan["work"])
        self._sites: dict[str, Site] = {}
        self.is_partial = False
        """Whether `stop_after=` has kept some of the training from running."""
        self._interrupts_before, self._has_met_interrupt = interrupts.count_so_far(), False

    def was_interrupted(self) -> bool:
        """The cell may have caught the Stop. What it computes after that is not what an unbroken run does."""
        return self._has_met_interrupt or interrupts.count_so_far() > self._interrupts_before

    def rewriter(self, file: str) -> rewriting.Rewriter:
        return rewriting.Rewriter("cell", self, functools.partial(self._new_site, file))

    def _new_site(self, file: str, name: str, line: int, names: Liveness) -> Site:
        place = sources.labels.get(file) or sources.label_of_own_cell(file) or os.path.basename(file)
        return Site(self, name, f"the loop in line {line} of {place}", names)

    def sites_for(self, *names: str) -> list[Site]:
        """The sites of a framework's loops, which have names and no place in the user's code."""
        return [self._sites.setdefault(name, Site(self, name, f"the loop over {name}")) for name in names]

    def run_trial(self, execute: Callable[[], None], values: dict[str, Any], gathered: list[str]) -> None:
        """A trial counts as a loop of one turn that assigns the gathered names, so a finished one runs no code."""
        (site,) = self.sites_for("trials")
        trial = self.enter(site)
        assert trial is not None
        point = self.begin(trial, Scope(values, assigned=set(gathered)))
        self.loops.clear()
        if point is not None:
            self.restore(trial, point)
            return
        is_too_late = self._pace.seconds_to_stop() < 0 or (self._saves and has_any_stopped(self._folder.job()))
        if self._team.decide("trial", is_too_late):
            self.is_partial = True
            values.update(dict.fromkeys(gathered))
            return
        execute()
        if self._can_save(trial):
            self._save(trial, has_ended=True)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as ending:
            ending.callback(self._close)
            ending.enter_context(map_teams.resuming(self._work))
            if self._saves and self._team.is_trial and self._team.is_first and self._plan["deadline"] is not None:
                self._stop_line = ending.enter_context(contextlib.closing(StopLine(self._folder.job())))
            if self._saves:
                with self._refusing():
                    progress = Progress(lambda: self.steps > 0, lambda: self.has_stopped() or self.was_interrupted())
                    self.keeper = Keeper(self._plan, self._folder, self._team, progress)
                    ending.callback(self.keeper.close)
                    self.keeper.open()
                self._say_what_happens(self.keeper)
            elif "after_partial" in self._place["notes"]:
                stores = [store.folder for store in self._folder.stores()]
                events = ending.enter_context(contextlib.closing(EventList(self._folder.job, os.getpid())))
                files = Files(stores, Progress(lambda: True, lambda: True), events, self._place["notes"]["id"])
                self._files = ending.enter_context(contextlib.closing(files))
                ending.enter_context(contextlib.closing(ReadFiles(files))).open([])
                files.follow_open_logs()
            self._owner = os.getpid(), threading.get_ident()
            ending.callback(self.patches.close)
            self.patches.open()
            began_at = time.monotonic()
            try:
                yield
            except GraphIsGone:
                if self.keeper is not None:
                    self.keeper.drop_last_point()
                raise
            self._say_if_idle(began_at)
            if self.keeper is not None and self.was_interrupted():
                self._say("resume=on: a Stop has cut the training short. Run the cell again to go on")
            elif self.keeper is not None and not self.is_partial and self.is_own_thread():
                with self._refusing():
                    self.keeper.finish(self.steps)
        if self.is_partial:
            self._say_that_it_stopped()

    def _close(self) -> None:
        self._owner, self._copies, self.loops = None, {}, []

    def _say(self, text: str) -> None:
        if self._team.is_first and text not in self._said:
            self._said.add(text)
            notices.say(text)

    def _say_what_happens(self, keeper: Keeper) -> None:
        if (last := keeper.last_of_earlier_run) is not None and keeper.was_finished:
            work = "a trial" if self._team.is_trial else "this training"
            self._say(f"resume=on: the run {last.job.name} has finished {work}, so its results are taken over")
        elif last is not None:
            updates = last.position.facts["updates"] or last.entry.step
            self._say(f"resume=on: going on from step {updates:,} of the run {last.job.name}")
        elif not self._team.is_trial:
            self._say(f"resume=on: {self._plan['why_anew']}")

    def _say_if_idle(self, since: float) -> None:
        is_idle = not (self.steps or self._team.is_trial or self._work.has_map)
        if is_idle and self._pace.is_long(time.monotonic() - since):
            self._say(
                "torch has made no backward pass or optimizer step so far. "
                "Until it does, resume=on saves nothing and stop_after= ends nothing"
            )

    def _say_that_it_stopped(self) -> None:
        has_point = self.keeper is not None and (self.keeper.has_written or self.keeper.last_of_earlier_run)
        goes_on = has_point or (self._team.is_trial and self._saves)
        then = "Run the cell again to go on" if goes_on else "It has left no resume point"
        step = self._updates or self.steps
        self._say(f"stop_after= ended the training at step {step:,}, so the results are partial. {then}")

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except ResumeError as error:
            self._saves = False
            raise ResumeError(f"resume=on cannot go on: {error}. {self._plan['how_to_start_again']}") from None

    def is_own_thread(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    def callee(self, called: Any) -> Any:
        """Gives the rewritten copy of one of the user's functions, and anything else as it is."""
        kind = type(called)
        if kind is FunctionType:
            return self._copy_of(called)
        if kind is MethodType and type(called.__func__) is FunctionType:
            copy = self._copy_of(called.__func__)
            return called if copy is called.__func__ else MethodType(copy, called.__self__)
        if kind is functools.partial:
            return functools.partial(self.callee(called.func), *called.args, **called.keywords)
        if kind is type or type(call := kind.__call__) is not FunctionType:
            return called
        if self.keeper is not None and self.keeper.witness is not None and instance_of(called, "torch.nn", "Module"):
            return functools.partial(self._call_with_witness, called)
        return called if (copy := self._copy_of(call)) is call else MethodType(copy, called)

    def _copy_of(self, function: FunctionType) -> FunctionType:
        code = function.__code__
        if (copy := self._copies.get(code, code)) is code:
            new_site = functools.partial(self._new_site, code.co_filename)
            is_wanted = self._owner is not None and is_users_function(function)
            copy = rewriting.rewritten_function(code, function.__globals__, self, new_site) if is_wanted else None
            self._copies[code] = copy
        if copy is None:
            inner = decorated.users_function_in(function)
            return self.callee(inner) if inner is not function and decorated.is_plain_call() else function
        made = FunctionType(copy, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
        made.__kwdefaults__ = function.__kwdefaults__
        return made

    def comprehend(self, items: Iterable[Any]) -> Iterable[Any]:
        """A loop in a function that a comprehension calls is known only by how often it has been entered."""
        return self._while_noted(items) if self.is_own_thread() and type(items) is not range else items

    def _while_noted(self, items: Iterable[Any]) -> Iterator[Any]:
        __tracebackhide__ = True
        self._comprehended.append(items)
        try:
            # `yield from` would close the user's generator or file after an error.
            yield from itertools.chain(items)
        finally:
            self._comprehended = [other for other in self._comprehended if other is not items]

    def _call_with_witness(self, model: Any, /, *arguments: Any, **options: Any) -> Any:
        __tracebackhide__ = True
        self.note_data("the model's input", (arguments, options))
        return model(*arguments, **options)

    def note_data(self, what: str, value: Any) -> None:
        if self.keeper is not None and self.keeper.witness is not None:
            self.keeper.witness.note_data(what, value)

    def note_item(self, loop: Loop, item: Any) -> None:
        if self.keeper is not None and self.keeper.witness is not None:
            self.keeper.witness.note_data(loop.key_of_item, item, f"the item of {loop.site.label}")

    def note_written(self, path: Any) -> None:
        if (follower := self.keeper or self._files) is not None and self.is_own_thread():
            follower.note_written(path)

    def note_imports(self, modules: Set[str]) -> None:
        for loop in self.loops:
            if self.keeper is not None and loop.before is not None:
                with self._giving_up_on_errors(loop):
                    self.keeper.observe_imports(loop, modules)

    def current(self, site: Site) -> Loop | None:
        return self.loops[-1] if self.loops and self.loops[-1].site is site and self.is_own_thread() else None

    def enter(self, site: Site) -> Loop | None:
        if not self.is_own_thread():
            return None
        self._entries[site.name] += 1
        self.loops.append(Loop(site, self._entries[site.name], next(self._serials), self.steps, self.has_stopped()))
        return self.loops[-1]

    def upcoming(self, site: Site) -> Point | None:
        """The point that the site's next run would go on from."""
        return None if self.keeper is None else self.keeper.pending.get((site.name, self._entries[site.name] + 1))

    def point_inside(self, outer: Point, site: Site) -> Point | None:
        """The point of that site in the turn that `outer` starts, if there is one."""
        address = site.name, outer.saved().entries.get(site.name, 0) + 1
        return None if self.keeper is None or outer.position.turn < 0 else self.keeper.pending.get(address)

    def begin(self, loop: Loop, scope: Scope, items: Any = None) -> Point | None:
        """Returns the earlier run's point for this loop, which the caller then has to `restore`."""
        site, keeper, loop.scope = loop.site, self.keeper, scope
        point = None if keeper is None or self.is_partial else keeper.pending.pop((site.name, loop.entry), None)
        if point is None and (site.is_idle or loop.entry < site.quiet_until or loop.is_late):
            return None
        is_nested = any(outer.is_followed for outer in self.loops[:-1])
        if point is None and site.has_trained:
            is_too_short = site.is_short and (is_nested or not self._pace.can_afford_more())
            if self._decide(loop, "entry", is_too_short):
                site.quiet_until = 2 * loop.entry if is_nested else 0
                return None
        loop.is_followed = True
        if point is not None:
            draws.give_first_streams(scope, point.saved().generators)
        if keeper is not None and self._saves:
            loop.orders, loop.has_loose_order = orders.of_sources([*self._comprehended, items])
            began_at = time.monotonic()
            with self._giving_up_on_errors(loop):
                keeper.observe(loop)
            self._pace.note_observation(time.monotonic() - began_at)
        loop.began_at = time.monotonic()
        loop.last_question = 0, loop.began_at
        return point

    def restore(self, loop: Loop, point: Point, replay: Any = None) -> None:
        assert self.keeper is not None
        with self._refusing():
            if (before := point.saved().steps_at_entry) != loop.steps_at_entry:
                raise ResumeError(
                    f"{loop.site.label} began after {loop.steps_at_entry} steps, and before after {before}"
                )
            # The witness sees no item that was fetched before the point, as those of the outer loops were.
            for outer, first in zip(self.loops[:-1], point.position.facts["numbers"], strict=False):
                if None not in (first, outer.number) and first != outer.number:
                    raise ResumeError(f"{outer.site.label} is at {outer.number}, and was at {first} in the first run")
            for each, first in zip(self.loops, point.position.facts["orders"], strict=False):
                if first and each.orders and first != each.orders:
                    raise ResumeError(f"{each.site.label} has its items in another order; {SORT_THEM}")
            saved = self.keeper.restore(loop, point, replay)
        counted = self._updates or self.steps
        self.steps, self._updates = point.entry.step, point.position.facts["updates"]
        self._team.note_skipped((self._updates or self.steps) - counted)
        self._entries = collections.Counter(saved.entries)
        loop.steps_at_point, loop.next_question = self.steps, loop.turn + 1
        loop.last_question = loop.turn, time.monotonic()

    def _decide(self, loop: Loop, topic: str, proposal: Any) -> Any:
        if self.keeper is not None and self.keeper.is_alone():
            return proposal
        return self._team.decide(f"{loop.site.name} {loop.entry} {topic}", proposal)

    def has_stopped(self) -> bool:
        return self._stop_after_step is not None and self.steps > self._stop_after_step and self._is_between_updates

    def before_turn(self, loop: Loop) -> bool:
        """Returns False if the loop has to end."""
        if self._stop_after_step is not None:
            # The loop that met the deadline may take no points, and yet have run to its end.
            if not self._has_last_point and self.steps > loop.steps_at_point and self._can_save(loop):
                self._stop(self._save(loop, has_ended=False))
            return not (self.has_stopped() and self.steps > loop.steps_at_entry)
        if not self.steps and len(self.loops) == 1 and loop.is_followed:
            self._say_if_idle(loop.began_at)
        if loop.turn < loop.next_question or self.steps == loop.steps_at_point or loop.has_changed_item:
            return True
        if self.keeper is not None and self.keeper.pending:
            self._forget_points_that_were_passed(self.keeper)
        (turn, asked_at), now = loop.last_question, time.monotonic()
        seconds = (now - asked_at) / max(1, loop.turn - turn)
        to_point, to_stop = self._pace.seconds_to_point(), self._pace.seconds_to_stop()
        to_next = min(_LONGEST_WITHOUT_QUESTION, to_point / 2 if self._can_save(loop) else to_stop, to_stop / 2)
        # Turns may become far slower, as when a frozen model is thawed.
        most_turns = sys.maxsize if self._plan["deadline"] is None else _MOST_TURNS_BEFORE_DEADLINE
        # A point inside a turn is of most use with one at its start, so that one comes before it is due.
        proposal = (
            min(to_point, to_stop) < 1.5 * seconds,
            to_stop < 2 * self._seconds_of_step(loop, seconds),
            min(most_turns, int(to_next / (seconds + 1e-9))),
        )
        saves, stops, turns = self._decide(loop, f"turn {loop.turn}", proposal)
        has_point = (saves or stops) and self._can_save(loop) and self._save(loop, has_ended=False)
        loop.next_question, loop.last_question = loop.turn + max(1, turns), (loop.turn, time.monotonic())
        if stops:
            self._stop(has_point)
        return not self.has_stopped()

    def _stop(self, has_point: bool) -> None:
        """With a point, the training makes one more step, since a point counts only once that step has been seen."""
        self._stop_after_step, self._has_last_point = self.steps - (not has_point), has_point

    def _seconds_of_step(self, loop: Loop, of_turn: float) -> float:
        return of_turn * loop.turn / max(1, self.steps - loop.steps_at_entry)

    def _forget_points_that_were_passed(self, keeper: Keeper) -> None:
        if any(
            self._entries[site] >= entry or self.steps > point.entry.step
            for (site, entry), point in keeper.pending.items()
        ):
            keeper.pending.clear()
            self._say("resume=on: the cell has not come to the loop of the earlier run's point, and trains again")

    def _can_save(self, loop: Loop) -> bool:
        if self.keeper is None or not self._saves or loop.before is None or self.keeper.pending or self.is_partial:
            return False
        if self.was_interrupted() or any(each.has_loose_order for each in self._down_to(loop)):
            return False
        outer = self.loops[-2] if loop.needs_outer_point else None
        return outer is None or outer.turn_of_point == outer.turn - 1

    def _down_to(self, loop: Loop) -> list[Loop]:
        """The loops around it, and itself."""
        return [each for each in self.loops if each.serial <= loop.serial]

    def _replayed(self, loop: Loop) -> set[int]:
        return set().union(*(each.replayed() for each in self._down_to(loop)))

    def _save(self, loop: Loop, has_ended: bool) -> bool:
        assert self.keeper is not None
        if not (has_ended or (loop.can_skip_turns and not loop.has_changed_item and self.keeper.witness is None)):
            return False
        began_at, numbers = time.monotonic(), [outer.number for outer in self.loops if outer.serial < loop.serial]
        loop.facts.update(updates=self._updates, numbers=numbers, orders=[each.orders for each in self._down_to(loop)])
        with self._giving_up_on_errors(loop):
            self.keeper.write(loop, self.steps, self._entries, self._replayed(loop), has_ended)
        self._pace.note_point(time.monotonic() - began_at, is_turn=not has_ended)
        loop.steps_at_point = self.steps
        return self.keeper.witness is not None

    @contextlib.contextmanager
    def _giving_up_on_errors(self, loop: Loop) -> Iterator[None]:
        """The training must not fail because it cannot be saved."""
        try:
            yield
        except CannotSave as error:
            self._give_up(loop, str(error))
        except Exception as error:
            self._give_up(loop, f"its state cannot be read ({type(error).__name__}: {error})")

    def _give_up(self, loop: Loop, why: str) -> None:
        loop.before = None
        outer = [other for other in self.loops if other.serial < loop.serial and other.before is not None]
        then = (
            f"A later run goes on from a turn of {outer[-1].site.label}" if outer else "A later run does it all again"
        )
        self._say(f"resume=on: {loop.site.label} cannot be resumed, since {why}. {then}")

    def note_stop(self, loop: Loop) -> None:
        loop.state = State.STOPPED
        self._become_partial()

    def _become_partial(self) -> None:
        was_partial, self.is_partial = self.is_partial, True
        if self._stop_line is not None and not was_partial:
            self._stop_line.wait_for_others()

    def end(self, loop: Loop, result: tuple[Any, ...] = ()) -> None:
        """Takes a point for a loop that has run to its end, if skipping it in a later run is worth the cost."""
        if self.keeper is not None and self.keeper.has_missed(loop.key_of_item):
            with self._refusing():
                raise ResumeError(f"{loop.site.label} has fewer items than in the first run")
        if self.steps == loop.steps_at_entry or not self._can_save(loop) or loop.needs_outer_point:
            return
        is_nested = any(outer.before is not None for outer in self.loops[:-1])
        is_worth_it = self._pace.is_worth_a_point(time.monotonic() - loop.began_at)
        is_worth_it |= not is_nested and (self._pace.can_afford_more() or not loop.site.has_trained)
        if self._decide(loop, "end", is_worth_it) or self._stop_after_step is not None:
            self._save(loop, has_ended=True)

    def leave(self, loop: Loop, error: BaseException | None) -> bool:
        """Forgets the loop and those inside it. Returns whether its `with` statement is to swallow the error."""
        del self.loops[self.loops.index(loop) :]
        # ipykernel's interrupts do not come through our handler.
        self._has_met_interrupt |= isinstance(error, KeyboardInterrupt)
        has_trained = self.steps > loop.steps_at_entry
        if has_trained or (loop.turn > 0 and not loop.is_late):
            loop.site.note_run(has_trained, not self._pace.is_worth_a_point(time.monotonic() - loop.began_at))
        loop.source = loop.scope = loop.before = None
        loop.result, loop.fetches = (), FetchLog([])
        return isinstance(error, Abandoned) and not any(outer.is_late for outer in self.loops)

    def before_backward(self, loss: Any) -> None:
        if self.is_own_thread():
            if self.keeper is not None and self.keeper.witness is not None:
                self.keeper.witness.note_loss(loss, self._team.arithmetic())
            self._count(is_update=not self._updates and self.steps > 0)
            self._is_between_updates = not self._updates

    def before_step(self, optimizer: Any) -> None:
        if self.is_own_thread():
            if self.keeper is not None and self.keeper.witness is not None:
                self.keeper.witness.note_optimizer(optimizer)
            self._count(is_update=True)
            # The step of an optimizer that wraps another, as ZeRO's does, is one update.
            self._updates += not self._is_in_update
            self._is_between_updates = self._is_in_update = True

    def after_step(self) -> None:
        """Lightning and LBFGS make their backward passes inside the step."""
        if self.is_own_thread():
            self._is_between_updates, self._is_in_update = True, False

    def _count(self, is_update: bool) -> None:
        __tracebackhide__ = True
        if self._stop_after_step is not None and is_update and any(loop.is_late for loop in self.loops):
            self._become_partial()
            raise Abandoned
        if self.keeper is not None and is_update and (crossed := self.keeper.take_back_crossed_points()) is not None:
            self._try_next_turn(crossed)
        if self.keeper is not None and self.keeper.witness is not None and is_update:
            with self._refusing():
                self.keeper.confirm()
        self.steps += 1
        if not self.loops and self._plan["deadline"] is not None:
            self._say(
                "stop_after= cannot end a training that is outside any for or while loop of yours, as this one is"
            )
        if self._saves and (name := self.loops[-1].site.name if self.loops else "") not in self._tried:
            self._try_out(name)

    def _try_next_turn(self, loop: Loop) -> None:
        """A loop that sums the losses of several turns is free of their graphs just after its step."""
        loop.vain_points, loop.next_question, self._has_last_point = loop.vain_points + 1, 0, False
        self._pace.hurry()
        if loop.vain_points == _MOST_VAIN_POINTS:
            self._give_up(loop, "each step's gradients go back into earlier turns")

    def _try_out(self, innermost: str) -> None:
        """Says at a loop's first step whether it cannot be saved, so that the user learns it before a long run."""
        assert self.keeper is not None
        self._tried.add(innermost)
        followed = [loop for loop in self.loops if loop.before is not None]
        if not self.loops:
            self._say(
                "resume=on: a step is made outside any loop that can be resumed, so a later run makes it again. Those "
                "are the loops of the cell, of functions that it calls directly, of Trainer and of Lightning"
            )
        for loop in followed:
            if loop.has_loose_order:
                self._give_up(loop, "it follows the order of a set, which differs in each session; use sorted()")
                return
            with self._giving_up_on_errors(loop):
                self.keeper.try_out(loop, self._replayed(loop))
