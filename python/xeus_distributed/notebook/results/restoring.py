"""Binds the names of one kept run, each from the best copy that can be loaded."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...common.kinds import instance_of
from ...transfer.loans import frozen
from ...transfer.stored_parcel import DamagedSave
from .binding import Binder
from .kept_run import KeptRun
from .saved_copies import Copy


class _Found(NamedTuple):
    copy: Copy
    peers: list[Copy]


class Restoring:
    def __init__(
        self, namespace: dict[str, Any], binder: Binder, run: KeptRun, attempt: int, rank: int | None, step: int | None
    ) -> None:
        self._namespace, self._binder, self._run, self._attempt, self._rank = namespace, binder, run, attempt, rank
        self._step = step
        self._problems: dict[Copy, dict[str, str]] = {}
        self._damage = dict.fromkeys(run.damage)

    def bind(self, names: list[str]) -> Iterator[str]:
        """Yields a line for each name. What shares a model's tensors comes with it, from the same copy."""
        pending, said = list(names), set[str]()
        self._run.unload(names)
        for name in pending:
            tasks = sorted(
                {one.task for one in self._run.copies() if name in one.names and one.attempt == self._attempt}
            )
            is_list = self._run.is_list(name) and self._rank is None
            found = {task: one for task in (tasks if is_list else [self._rank]) if (one := self._find(name, task))}
            yield from (line for line in self._damage if line not in said)
            said.update(self._damage)
            if not found:
                yield f"`{name}` is not bound: {self._why_not(name)}"
                continue
            first = next(iter(found.values()))
            pending += [one for one in first.copy.parcel.header["linked"] if one not in pending]
            if name in first.copy.bound and self._namespace.get(name) is first.copy.values[name]:
                yield f"`{name}` is bound already. To have it as it was saved, recover its model."
                continue
            for one in found.values():
                one.copy.bound.add(name)
            line, is_bound = self._bind_list(name, found) if is_list else self._bind_one(name, first)
            if is_bound and (not is_list or len(found) == len(tasks)):
                self._run.note_recovered([name])
            yield line

    def _find(self, name: str, task: int | None) -> _Found | None:
        for copy, peers in self._run.choices(name, self._attempt, task):
            if self._step not in (None, copy.step):
                continue
            # A value that could not be rebuilt is tried again by each command, since the cause may have been mended.
            if name not in copy.values and copy not in self._problems:
                self._load(copy, peers)
            if name in copy.values:
                return _Found(copy, peers)
        return None

    def _load(self, copy: Copy, peers: list[Copy]) -> None:
        importlib.invalidate_caches()
        try:
            header = copy.parcel.header
            copy.parcel.siblings = [one.parcel for one in peers]
            values, self._problems[copy] = self._binder.unpack(copy.parcel, {*header["wanted"], *header["linked"]})
            copy.values = values | copy.values
        except DamagedSave as error:
            self._problems[copy] = dict.fromkeys(copy.names, "its save is damaged")
            self._damage[str(error)] = None

    def _why_not(self, name: str) -> str:
        steps = sorted({one.step for one in self._run.copies() if name in one.names and one.attempt == self._attempt})
        if self._step not in (None, *steps):
            return f"it has no save at step {self._step}, only at {', '.join(map(str, steps))}"
        reasons = (problems[name] for problems in self._problems.values() if name in problems)
        return next(
            reasons,
            "no save that has it can be reached" if self._rank is None else f"rank {self._rank} did not save it",
        )

    def _origin(self, found: _Found) -> str:
        copy, run = found.copy, self._run
        is_last = self._attempt >= max(run.last_attempt, *(one.attempt for one in run.copies()))
        origin = f"replaced in {run.label}" if copy.reason == "replaced" else f"from {run.label}"
        return origin + ("" if is_last else " before a restart")

    def _bind_list(self, name: str, found: dict[int | None, _Found]) -> tuple[str, bool]:
        run, first = self._run, next(iter(found.values()))
        count = max(
            run.task_count, 1 + max(task or 0 for task in found), 0 if run.notes["trials"] else first.copy.ranks
        )
        places = run.bound.get(name) or [None] * count
        self._namespace[name] = [
            found[task].copy.values[name] if task in found else one for task, one in enumerate(places)
        ]
        line = f"Bound `{name}`, {self._origin(first)}"
        if lacking := [str(task) for task, one in enumerate(places) if one is None and task not in found]:
            line += f", with None for {'trial' if run.notes['trials'] else 'rank'} {', '.join(lacking[:20])}"
        reasons = [problems[name] for problems in self._problems.values() if name in problems]
        line += f" ({reasons[0]})" if lacking and reasons else ""
        return f"{line}.{self._reservations(name, first)}", True

    def _bind_one(self, name: str, found: _Found) -> tuple[str, bool]:
        copy, header = found.copy, found.copy.parcel.header
        value, own, target = copy.values[name], self._namespace.get(name), name
        who = "the ranks" if copy.is_sharded else f"{'trial' if self._run.notes['trials'] else 'rank'} {copy.task}"
        when = f" at step {copy.step}" if copy.step else ""
        whence = f"{self._origin(found)}, as {who} {'autosaved' if copy.round else 'had'} it{when}."
        if name in header.get("lacks_frozen", ()):
            models = (one for one in (own, *self._namespace.values()) if instance_of(one, "torch.nn", "Module"))
            if lacking := frozen.fill_in(value, header["lacks_frozen"][name], models):
                why = f"it was saved without its frozen weights, and no model here has the same `{lacking}`"
                return f"`{name}` is not bound: {why}. Load the model that it started from, and recover again", False
        if name in header.get("state_dicts", ()):
            with contextlib.suppress(Exception):
                own.load_state_dict(value)  # type: ignore[union-attr]
                return f"Loaded the weights into the notebook's `{name}`, {whence}", True
        may_differ = name in header.get("paths", ()) or name in header.get("state_dicts", ())
        if may_differ and own is not None and type(own).__name__ != type(value).__name__:
            target = f"recovered_{name}"
            whence += f" The notebook's `{name}` is a {type(own).__name__}, and stays."
        self._namespace[target] = value
        return f"Bound `{target}`, {whence}{self._reservations(name, found)}", True

    def _reservations(self, name: str, found: _Found) -> str:
        copy, said = found.copy, ""
        if name in copy.parcel.header.get("state_dicts", ()):
            said += " It could not be pickled, so this is its state dict: give it to a new model's load_state_dict."
        if any(one.is_mid_step for one in (copy, *found.peers)):
            said += " An optimizer failed in the middle of the next step, which some weights may have had."
        if steps := sorted({one.step for one in found.peers} - {copy.step}):
            said += f" No step has every rank's shard, so some are of step {steps[0]}."
        if helpers := [one for one in self._problems.get(copy, ()) if one not in copy.names]:
            said += f" Its code reads `{helpers[0]}`, which is not bound: {self._problems[copy][helpers[0]]}."
        return said
