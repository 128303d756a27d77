"""`%distributed recover`: what ranks saved when their cell bound nothing, or when the notebook replaced their copy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from IPython.core.error import UsageError

from ... import _core
from ...common import notices
from ...transfer import salvage
from ...transfer.parcel import Parcel
from ...transfer.scan import TransferError
from .binding import Binder

_FLAGS = ("--earlier", "--discard")


@dataclass
class _Copy:
    """One rank's parcel. It is loaded once, so that names which are recovered one by one stay linked."""

    parcel: Parcel
    values: dict[str, Any] | None = None
    problems: dict[str, str] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return self.parcel.header["wanted"] + self.parcel.header["linked"]


@dataclass
class _Saved:
    copies: dict[int, _Copy]
    """By rank."""
    places: list[Any] | None
    """For a gathered name, what stands where a rank saved nothing."""
    origin: str
    seconds: float
    was_recovered: bool = False


class Recovery:
    def __init__(self, namespace: dict[str, Any], binder: Binder) -> None:
        self._namespace, self._binder = namespace, binder
        self._saved: dict[str, _Saved] = {}
        self._earlier: dict[str, _Saved] = {}
        """A longer run's value, which a shorter one's would have pushed out before anyone recovered it."""
        self._latest: list[str] = []

    def has(self, name: str) -> bool:
        return name in self._saved

    def keep_replaced(self, tasks: list[dict[str, Any]], label: str, pushed: list[str]) -> None:
        copies = _saves_of(tasks, "replaced")
        names = self._keep(copies, {}, f"replaced in {label}", 0)
        if unasked := [name for name in names if name not in pushed]:
            command = f"%distributed recover {' '.join(unasked)}"
            notices.say(f"the ranks had changed {notices.quoted(unasked)}, and their copy is saved: {command}")
        for line in _problems_of(copies):
            notices.say(line)

    def keep_failed(
        self, tasks: list[dict[str, Any]], gathered: dict[str, list[Any]], is_sweep: bool, label: str
    ) -> str:
        """Returns the lines for the cell's error. A sweep's finished trials have been bound."""
        finished = {} if is_sweep else {rank: one["results"] for rank, one in enumerate(tasks) if one["results"]}
        copies = {**_saves_of(tasks, "failed"), **{rank: _Copy(Parcel(one)) for rank, one in finished.items()}}
        seconds = max((one["duration"] for one in tasks), default=0)
        lines = _problems_of(copies)
        if names := self._keep(copies, gathered, f"from {label}", seconds):
            as_weights = {name for copy in copies.values() for name in copy.parcel.header.get("state_dicts", ())}
            described = ", ".join(f"`{name}` (its state dict)" if name in as_weights else f"`{name}`" for name in names)
            who = "The unfinished trials" if is_sweep else "Nothing was bound, but the ranks"
            lines.append(f"{who} saved {described}. To bind what they saved, run: %distributed recover")
            lines += (
                f"The `{name}` {self._earlier[name].origin} is kept too: %distributed recover --earlier {name}"
                for name in names
                if name in self._earlier
            )
        return "".join(f"{line}\n" for line in lines)

    def _keep(self, copies: dict[int, _Copy], gathered: dict[str, list[Any]], origin: str, seconds: float) -> list[str]:
        copies = dict(sorted(copies.items()))
        names = list(dict.fromkeys(name for copy in copies.values() for name in copy.names))
        for name in names:
            having = [(rank, copy) for rank, copy in copies.items() if name in copy.names]
            candidates = [one for one in (self._saved.get(name), self._earlier.pop(name, None)) if one is not None]
            if longer := [one for one in candidates if not one.was_recovered and one.seconds > max(2 * seconds, 1)]:
                self._earlier[name] = max(longer, key=lambda one: one.seconds)
            self._saved[name] = _Saved(
                dict(having if name in gathered else having[:1]), gathered.get(name), origin, seconds
            )
        self._latest = names or self._latest
        return names

    def run_command(self, words: list[str]) -> None:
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
        values = {rank: self._load(copy)[name] for rank, copy in saved.copies.items() if name in self._load(copy)}
        first = next(iter(saved.copies.values()))
        if not values:
            return f"`{name}` is not bound: {first.problems.get(name, 'it could not be rebuilt')}"
        saved.was_recovered = True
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
        return line + "."

    def _load(self, copy: _Copy) -> dict[str, Any]:
        def load_what_it_can(receive: Callable[[str, Any], None]) -> None:
            copy.problems = salvage.load(copy.parcel, receive) or {}

        if copy.values is None:
            with contextlib.suppress(Exception):
                copy.values = self._binder.unpack(copy.parcel, set(copy.names), copy.parcel.load)
        if copy.values is None:
            try:
                copy.values = self._binder.unpack(copy.parcel, set(copy.names), load_what_it_can)
            except TransferError as error:
                copy.values, copy.problems = {}, dict.fromkeys(copy.names, str(error))
        return copy.values

    def describe(self) -> str:
        stores = self._saved, self._earlier
        parcels = {copy.parcel for store in stores for one in store.values() for copy in one.copies.values()}
        size = _core.format_bytes(sum(parcel.size for parcel in parcels))
        return f"Saved for %distributed recover: {', '.join(self._saved)} ({size})\n" if self._saved else ""


def _saves_of(tasks: list[dict[str, Any]], reason: str) -> dict[int, _Copy]:
    parcels = ((rank, Parcel(mapping)) for rank, one in enumerate(tasks) for mapping in one["saves"])
    return {rank: _Copy(parcel) for rank, parcel in parcels if parcel.header["reason"] == reason}


def _problems_of(copies: dict[int, _Copy]) -> list[str]:
    saved = {name for copy in copies.values() for name in copy.names}
    problems = {name: why for copy in copies.values() for name, why in copy.parcel.header.get("problems", {}).items()}
    return [f"`{name}` was not saved ({why})" for name, why in problems.items() if name not in saved]
