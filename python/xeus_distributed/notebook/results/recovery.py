"""`%distributed recover`: what ranks saved when their cell bound nothing, or when the notebook replaced their copy."""

from __future__ import annotations

import collections
import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from IPython.core.error import UsageError

from ... import _core
from ...common import notices
from ...transfer.parcel import Parcel
from .binding import Binder
from .unbound import Unbound

_FLAGS = ("--earlier", "--discard")


@dataclass(eq=False)
class _Copy:
    """One rank's parcel. Loaded values are kept, so that names which are recovered one by one stay linked."""

    task: int
    parcel: Parcel
    values: dict[str, Any] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return self.parcel.header["wanted"] + self.parcel.header["linked"]


@dataclass(eq=False)
class _Saved:
    copies: dict[int, _Copy]
    """The parcels that hold the name, by task."""
    places: list[Any] | None
    """For a gathered name, what stands where a rank saved nothing."""
    origin: str
    seconds: float
    was_recovered: bool = False
    on_recovered: Callable[[], None] = lambda: None


class Recovery:
    def __init__(self, namespace: dict[str, Any], binder: Binder) -> None:
        self._namespace, self._binder = namespace, binder
        self._unsettled: list[Unbound] = []
        self._saved: dict[str, _Saved] = {}
        self._earlier: dict[str, _Saved] = {}
        """By name, a longer run's value that a shorter run's would have pushed out before anyone recovered it."""
        self._latest: list[str] = []

    def hold(self, unbound: Unbound) -> Unbound:
        """Holds a cell's results, so that `recover` has them whatever goes wrong from here on."""
        self._settle_all()
        self._unsettled.append(unbound)
        return unbound

    def settle(self, unbound: Unbound) -> str:
        """Keeps what has not been bound. Returns the lines that say so, for the cell's error."""
        self._keep_replaced(unbound)
        outcome, options = unbound.outcome, unbound.options
        has_succeeded = outcome.error is None and unbound.bound
        by_attempt: dict[int, list[_core.Returned]] = collections.defaultdict(list)
        for one in sorted(outcome.parcels, key=lambda one: (one.attempt, one.task, one.member, one.is_save)):
            is_last = one.attempt == outcome.last_attempt
            if (one.task not in unbound.bound_tasks) if is_last else not has_succeeded:
                by_attempt[one.attempt].append(one)
        advice, kept = "", list[_Saved]()
        for attempt, parcels in by_attempt.items():
            origin = f"from {unbound.label}" + ("" if attempt == outcome.last_attempt else " before a restart")
            copies = [_Copy(one.task, Parcel(one.data)) for one in parcels]
            copies = [one for one in copies if one.parcel.header.get("reason", "failed") == "failed"]
            places = {name: list(unbound.bound.get(name, [None] * len(outcome.tasks))) for name in options.gather}
            saved = self._keep(copies, places, origin, max(one.seconds for one in parcels))
            advice = self._describe_kept(copies, list(saved), bool(options.each and unbound.bound)) or advice
            kept += saved.values()
        _call_once_recovered(kept, unbound.on_collected)
        self._unsettled = [one for one in self._unsettled if one is not unbound]
        return advice

    def _settle_all(self) -> None:
        for unbound in list(self._unsettled):
            self.settle(unbound)

    def has(self, name: str) -> bool:
        self._settle_all()
        return name in self._saved

    def _keep_replaced(self, unbound: Unbound) -> None:
        copies = sorted((_Copy(*one) for one in unbound.saves("replaced")), key=lambda one: one.task)
        names = self._keep(copies, {}, f"replaced in {unbound.label}", 0)
        if unasked := [name for name in names if name not in unbound.options.push]:
            command = f"%distributed recover {' '.join(unasked)}"
            notices.say(f"the ranks had changed {notices.quoted(unasked)}, and their copy is saved: {command}")
        for line in _problems_of(copies):
            notices.say(line)

    def _describe_kept(self, copies: list[_Copy], names: list[str], is_partly_bound: bool) -> str:
        lines = _problems_of(copies)
        if names:
            as_weights = {name for copy in copies for name in copy.parcel.header.get("state_dicts", ())}
            described = ", ".join(f"`{name}` (its state dict)" if name in as_weights else f"`{name}`" for name in names)
            who = "The unfinished trials" if is_partly_bound else "Nothing was bound, but the ranks"
            lines.append(f"{who} saved {described}. To bind what they saved, run: %distributed recover")
            lines += (
                f"The `{name}` {self._earlier[name].origin} is kept too: %distributed recover --earlier {name}"
                for name in names
                if name in self._earlier
            )
        return "".join(f"{line}\n" for line in lines)

    def _keep(
        self, copies: list[_Copy], gathered: dict[str, list[Any]], origin: str, seconds: float
    ) -> dict[str, _Saved]:
        """`copies` are in order of preference."""
        kept = {}
        for name in dict.fromkeys(name for copy in copies for name in copy.names):
            having: dict[int, _Copy] = {}
            for copy in copies:
                if name in copy.names and (name in gathered or not having):
                    having.setdefault(copy.task, copy)
            candidates = [one for one in (self._saved.get(name), self._earlier.pop(name, None)) if one is not None]
            if longer := [one for one in candidates if not one.was_recovered and one.seconds > max(2 * seconds, 1)]:
                self._earlier[name] = max(longer, key=lambda one: one.seconds)
            kept[name] = self._saved[name] = _Saved(having, gathered.get(name), origin, seconds)
        self._latest = list(kept) or self._latest
        return kept

    def run_command(self, words: list[str]) -> None:
        self._settle_all()
        names = [name for word in words if word not in _FLAGS for name in word.split(",") if name]
        store = self._earlier if "--earlier" in words else self._saved
        if not store:
            raise UsageError("nothing has been saved. Ranks save the names in pull= and gather= when their cell fails")
        for name in (name for name in names if name not in store):
            raise UsageError(f"`{name}` has not been saved; there is {notices.quoted(list(store))}")
        if "--discard" in words:
            for name in names or list(store):
                del store[name]
                self._earlier.pop(name, None)
            return
        names = names or [name for name in self._latest if name in store] or list(store)
        # What shares a model's tensors has to come with it.
        linked = (name for one in names for copy in store[one].copies.values() for name in copy.parcel.header["linked"])
        for name in dict.fromkeys([*names, *(name for name in linked if name in store)]):
            print(self._recover(name, store[name]))

    def _recover(self, name: str, saved: _Saved) -> str:
        for copy in saved.copies.values():
            self._load(copy, name)
        values = {rank: copy.values[name] for rank, copy in saved.copies.items() if name in copy.values}
        first = next(iter(saved.copies.values()))
        if not values:
            return f"`{name}` is not bound: {first.problems.get(name, 'it could not be rebuilt')}"
        line = f"Bound `{name}`, {saved.origin}"
        if saved.places is None:
            ((rank, self._namespace[name]),) = values.items()
            line += f", as rank {rank} had it"
        else:
            self._namespace[name] = [values.get(rank, one) for rank, one in enumerate(saved.places)]
            if lacking := [str(rank) for rank, one in enumerate(saved.places) if one is None and rank not in values]:
                line += f", with None for rank {', '.join(lacking)}"
        if name in first.parcel.header.get("state_dicts", ()):
            line += ". It could not be pickled, so this is its state dict: give it to a new model's load_state_dict"
        if len(values) == len(saved.copies):
            saved.was_recovered = True
            saved.on_recovered()
        return line + "."

    def _load(self, copy: _Copy, name: str) -> None:
        """A value that could not be rebuilt is tried again, since the user may have mended the cause."""
        if name not in copy.values:
            importlib.invalidate_caches()
            values, copy.problems = self._binder.unpack(copy.parcel, set(copy.names))
            copy.values = values | copy.values

    def describe(self) -> str:
        self._settle_all()
        stores = self._saved, self._earlier
        parcels = {copy.parcel for store in stores for one in store.values() for copy in one.copies.values()}
        size = _core.format_bytes(sum(parcel.size for parcel in parcels))
        return f"Saved for %distributed recover: {', '.join(self._saved)} ({size})\n" if self._saved else ""


def _call_once_recovered(kept: list[_Saved], act: Callable[[], None]) -> None:
    waiting = set(map(id, kept))

    def strike_off(address: int) -> None:
        waiting.discard(address)
        if not waiting:
            act()

    for one in kept:
        one.on_recovered = functools.partial(strike_off, id(one))
    if not kept:
        act()


def _problems_of(copies: list[_Copy]) -> list[str]:
    saved = {name for copy in copies for name in copy.names}
    problems = {name: why for copy in copies for name, why in copy.parcel.header.get("problems", {}).items()}
    return [f"`{name}` was not saved ({why})" for name, why in problems.items() if name not in saved]
