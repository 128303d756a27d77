"""One run of a loop, and the hooks through which rewritten code tells of it."""

from __future__ import annotations

import enum
import functools
import inspect
import operator
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

from ..common import notices
from .consulted_models import ConsultedModels
from .errors import ResumeError
from .fetches import FetchLog, Stored
from .kept_items import KeptItems
from .liveness import Liveness
from .state import bulk, draws
from .state.observation import Observation
from .state.walk import Scope

if TYPE_CHECKING:
    from .file_versions import Status
    from .points import Point
    from .writers import Held

_SHORT_ENTRIES = 3


class Abandoned(BaseException):
    """Ends a loop that was about to make its first step after the time of `stop_after=`."""


class State(enum.Enum):
    RUNNING = enum.auto()
    SKIPPED = enum.auto()
    """An earlier run has finished the loop."""
    STOPPED = enum.auto()


class Follower(Protocol):
    """What follows a cell's loops."""

    loops: list[Loop]

    def enter(self, site: Site) -> Loop | None: ...

    def upcoming(self, site: Site) -> Point | None: ...

    def begin(self, loop: Loop, scope: Scope, items: Any = None) -> Point | None: ...

    def restore(self, loop: Loop, point: Point, replay: Any = None) -> Any: ...

    def before_turn(self, loop: Loop) -> bool: ...

    def note_item(self, loop: Loop, item: Any) -> None: ...

    def note_stop(self, loop: Loop) -> None: ...

    def end(self, loop: Loop, result: tuple[Any, ...] = ()) -> None: ...

    def leave(self, loop: Loop, error: BaseException | None) -> bool: ...

    def current(self, site: Site) -> Loop | None: ...

    steps: int


class Loop:
    """One run of a loop, from its entry to its end."""

    def __init__(self, site: Site, entry: int, serial: int, steps: int, is_late: bool) -> None:
        self.site, self.entry, self.serial, self.steps_at_entry = site, entry, serial, steps
        self.is_late = is_late
        """Whether it began after the training had been stopped."""
        self.state, self.turn, self.is_followed = State.RUNNING, 0, False
        self.began_at = time.monotonic()
        self.scope: Scope | None = None
        self.before: Observation | None = None
        """None if the loop takes no resume points."""
        self.files_before: dict[str, Status] = {}
        self.files_held: Held | None = None
        self.states_of_generators: tuple[tuple[Any, bytes], ...] = ()
        self.source: Any = None
        """The iterator of the loop's items."""
        self.number: int | None = None
        """The present item or its first part, if that is a number such as the epoch or the fold."""
        self.orders: list[int] = []
        self.has_loose_order = False
        """Whether it or a comprehension around it goes over a set, so that no count tells which item it is at."""
        self.can_skip_turns = True
        self.has_changed_item = False
        """Whether the last turn has changed its item, which the iterator may have kept."""
        self.needs_outer_point = False
        """Whether the loop can only be reached from a point at the start of the turn around it."""
        self.steps_at_point, self.turn_of_point = steps, 0
        self.vain_points = 0
        """How many in a row have been discarded, since a gradient went back across them."""
        self.next_question, self.last_question = 1, (0, self.began_at)
        self.fetches = FetchLog([])
        self.settings_before: dict[tuple[str, str], Any] = {}
        self.environment_before: dict[str, str] = {}
        self.result: tuple[Any, ...] = ()
        """The value of a `return` inside the loop, if there has been one."""
        self.facts: dict[str, Any] = {}

    @property
    def key_of_item(self) -> str:
        """The name under which a `Witness` notes the loop's next item."""
        return f"the item of the loop {self.site.name} at entry {self.entry}"

    def fetch(self, take: Callable[[], Any]) -> Any:
        """Takes the next item."""
        __tracebackhide__ = True
        if self.before is None or not self.can_skip_turns:
            return take()
        item = self.fetches.watch(self.turn, take)
        if self.fetches.is_full:
            self.fetches, self.can_skip_turns = FetchLog([]), False
            notices.say(f"resume=on: {self.site.label} takes no more points, since its iterator has drawn so often")
        return item

    def replayed(self) -> set[int]:
        """The ids of the iterators that `replay` moves on. The data that they go over may be changed by the turns."""
        parts = [] if self.source is None else bulk.inside_of_iterator(self.source)
        return {id(part) for part in parts if hasattr(type(part), "__next__")}

    def replay(self, fetch: Any, turns: int, fetches: Stored) -> None:
        for turn in self.fetches.replay(fetches, turns):
            try:
                fetch()
            except StopIteration:
                raise ResumeError(f"{self.site.label} has only {turn} items, and had at least {turns}") from None


class Site:
    """A loop in the code. Its public methods are called by the rewritten loop, which `rewriting` shows."""

    def __init__(self, follower: Follower, name: str, label: str, names: Liveness | None = None) -> None:
        self._follower, self.name, self.label, self._names = follower, name, label, names
        self.is_idle = False
        """Whether its last run made turns and no step. Such a loop is only counted."""
        self.quiet_until = self._short_entries = 0
        """The entry before which the loop is only counted, since it is too short to be worth a point."""
        self._length: int | None = None
        self.has_trained = False

    @property
    def is_short(self) -> bool:
        return self._short_entries >= _SHORT_ENTRIES

    def note_run(self, has_trained: bool, is_short: bool) -> None:
        self.has_trained |= has_trained
        self.is_idle = not self.has_trained
        self._short_entries = self._short_entries + 1 if is_short else 0

    def __enter__(self) -> None:
        # `enumerate(loader)` starts the workers before `turns` is called.
        if (point := self._follower.upcoming(self)) is not None:
            draws.give_first_streams(self._scope_of(sys._getframe(1)), point.saved().generators)
        self._follower.enter(self)

    def __exit__(self, _kind: Any, error: BaseException | None, _trace: Any) -> bool:
        if (loop := self._follower.current(self)) is None:
            return False
        try:
            if loop.result and error is None and loop.state is State.RUNNING:
                self._follower.end(loop, loop.result)
        finally:
            is_handled = self._follower.leave(loop, error)
        return is_handled

    def _begin(self, loop: Loop, items: Any = None) -> Point | None:
        return self._follower.begin(loop, self._scope_of(sys._getframe(2)), items)

    def _scope_of(self, frame: FrameType) -> Scope:
        assert self._names is not None
        own = frame if frame.f_code.co_flags & inspect.CO_OPTIMIZED else None
        return Scope(frame.f_globals, own, self._names.reads, self._names.assigned)

    def turns(self, items: Iterable[Any]) -> Iterable[Any]:
        if (loop := self._follower.current(self)) is None:
            return items
        if type(items) is range and (length := len(items[: sys.maxsize])) != self._length:
            self._length, self._short_entries, self.quiet_until = length, 0, 0
        point = self._begin(loop, items)
        if not loop.is_followed:
            return items
        if point is not None and point.position.turn < 0:
            self._follower.restore(loop, point)
            return ()
        loop.source = source = iter(items)
        if point is not None and type(items) in (range, list, tuple):
            self._follower.restore(loop, point)
            source.__setstate__(loop.turn)  # type: ignore[attr-defined]
        elif point is not None:
            self._follower.restore(loop, point, source.__next__)
        return _Turns(self._follower, loop, fetches_ahead=type(items) not in (range, list, tuple))

    def turn(self) -> bool:
        """For a `while` loop, before its condition."""
        if (loop := self._follower.current(self)) is None:
            return True
        if loop.scope is None and (point := self._begin(loop)) is not None:
            self._follower.restore(loop, point)
        if loop.is_followed and loop.state is State.RUNNING and not self._follower.before_turn(loop):
            self._follower.note_stop(loop)
        loop.turn += 1
        return loop.state is State.RUNNING

    def ran_out(self) -> bool:
        """Whether the loop's `else` is to run."""
        return (loop := self._follower.current(self)) is None or loop.state is State.RUNNING

    def returning(self, value: Any) -> Any:
        if (loop := self._follower.current(self)) is not None:
            loop.result = (value,)
        return value

    def ended(self) -> bool:
        """Returns True if the skipped loop had ended with a `return`."""
        if (loop := self._follower.current(self)) is None:
            return False
        if loop.state is State.RUNNING:
            loop.result = ()
            self._follower.end(loop)
        return bool(loop.result)

    def result(self) -> Any:
        return operator.attrgetter("result")(self._follower.current(self))[0]


class _Turns(Iterator[Any]):
    """The iterator of a followed `for` loop. Before each item it lets the follower save or stop."""

    def __init__(self, follower: Follower, loop: Loop, fetches_ahead: bool) -> None:
        self._follower, self._loop, self._fetches_ahead = follower, loop, fetches_ahead
        self._kept = KeptItems(loop.source, loop.before.seen) if loop.before is not None and fetches_ahead else None
        self._models = ConsultedModels()

    def __next__(self) -> Any:
        __tracebackhide__ = True
        follower, loop = self._follower, self._loop
        loop.has_changed_item = self._kept is not None and self._kept.has_doubt()
        goes_on = follower.before_turn(loop)
        steps, item = follower.steps, None
        # A loop that has no more items is whole, also after a stop. Asking one that trains as it fetches would train.
        if goes_on or loop.can_skip_turns:
            item = self._fetch() if self._fetches_ahead else next(loop.source)
        loop.can_skip_turns &= follower.steps == steps
        if not goes_on:
            follower.note_stop(loop)
            raise StopIteration
        first = item[0] if type(item) is tuple and item else item
        loop.turn, loop.number = loop.turn + 1, first if type(first) is int else None
        follower.note_item(loop, item)
        return item

    def _fetch(self) -> Any:
        """Looks closely only at the turns 0, 1, 3, 7 and so on, since that is slow."""
        __tracebackhide__ = True
        loop, kept = self._loop, self._kept
        take, is_followed = loop.source.__next__, loop.turn & (loop.turn + 1) == 0
        if kept is None:
            return loop.fetch(take)
        item = loop.fetch(functools.partial(self._models.watch, take) if is_followed and kept.keepers else take)
        if kept.has_kept_a_changed_one(item, is_followed):
            self._skip_no_turns("its turns change items in place that its iterator keeps")
        elif is_followed and self._models.have_been_trained():
            self._skip_no_turns("its iterator calls a model that its turns train")
        return item

    def _skip_no_turns(self, why: str) -> None:
        self._kept, self._loop.can_skip_turns = None, False
        notices.say(f"resume=on: {self._loop.site.label} takes no points between its turns, since {why}")
