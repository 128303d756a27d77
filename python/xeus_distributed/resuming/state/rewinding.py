"""Puts the notebook's objects back as a stopped split cell found them, before its first lines run again."""

from __future__ import annotations

import collections
from typing import Any

from ..errors import ResumeError
from . import bulk, bystanders, slots
from .kinds import Kind
from .observation import Comparison, Mark, mark_of
from .slots import Path, Slots, Step
from .walk import Found, Scope, Walk

_MOST_BYTES = 512 << 20


class Start:
    """How a cell's inputs were as it began. It has copies of their numbers, the smallest first, and no object."""

    def __init__(self, scope: Scope) -> None:
        self._scope, walk = scope, Walk(scope, with_assigned=False)
        self._before = bystanders.observe(walk)
        whole = (found.value for found in walk.found.values() if found.kind is Kind.BULK)
        self._copies = bulk.copies_of_smallest(whole, _MOST_BYTES, walk.sorter)
        self._rows = {at: list(map(bulk.copy_of, rows.all)) for at, rows in self._before.rows.items()}
        self._left_at: dict[int, Path] = {}
        self._left_variables: dict[tuple[str, str], Mark] = {}
        self._untouched: set[int | tuple[str, str]] = set()
        """The bystanders that the cell has not changed, and that the user is free to change."""

    def _walk_again(self) -> Walk:
        bystanders.catch_up(walk := Walk(self._scope, with_assigned=False), self._before)
        return walk

    def note_end(self) -> None:
        """Frees the copies of what the cell has not changed."""
        now = self._walk_again()
        comparison = Comparison(self._before, now)
        self._rows = {address: self._rows[address] for address in comparison.changed_rows() if address in self._rows}
        self._left_variables = {key: mark_of(value, now) for key, value in now.variables.items()}
        self._left_at = {
            address: found.path for address, found in now.found.items() if comparison.is_same_object(found)
        }
        changed = {address for address in self._left_at if comparison.has_changed(now.found[address])}
        constants = ((key, mark) for key, mark in self._before.variables.items() if not isinstance(mark, int))
        rebound = {key for key, mark in constants if self._left_variables.get(key, mark) != mark}
        self._untouched = self._before.bystanders - changed - rebound
        for address in self._left_at:
            if not comparison.has_new_contents(now.found[address]):
                self._copies.pop(address, None)

    def rewind(self, has_point: bool) -> None:
        """Leaves alone what the notebook has made anew since. Raises `ResumeError` before it has changed anything."""
        now = self._walk_again()
        comparison = Comparison(self._before, now)
        living = {
            address: found
            for address, found in now.found.items()
            if comparison.is_same_object(found) and self._left_at.get(address) == found.path
        }
        values = {id(value): value for value in now.variables.values() if now.sorter.kind_of(value) is Kind.CODE}
        values.update((address, found.value) for address, found in living.items())
        refills, edits = [], []
        for address, found in living.items():
            seen = self._before.seen[address]
            if address in self._untouched:
                continue
            if seen.kind is Kind.HOLDER and found.kind is not Kind.FIXED:
                edits.append((found.value, *self._edit_of(found, comparison, values)))
            elif found.digest != seen.digest and address in self._copies:
                refills.append((found.value, self._copies[address]))
            # Every resume point holds the weights that have changed.
            elif found.digest != seen.digest and (not has_point if found.is_weight else found.is_users):
                raise _refusal(found.path)
        variables = {
            key: self._value_of(mark, values)
            for key, mark in self._before.variables.items()
            if key not in self._untouched
            if key not in now.variables or mark_of(now.variables[key], now) == self._left_variables.get(key)
        }
        for address, copies in self._rows.items():
            refills += zip(self._before.rows[address].all, copies, strict=True)
        for value, contents in refills:
            bulk.refill(value, contents)
        for edit in edits:
            slots.assign(*edit)
        for (namespace, name), value in variables.items():
            self._scope.variables(namespace)[name] = value

    def _edit_of(
        self, found: Found, comparison: Comparison, values: dict[int, Any]
    ) -> tuple[Slots, list[Step], list[Step] | None]:
        marks, changed = self._before.seen[id(found.value)].marks, {}
        added = [step for step in found.slots if step not in marks]
        for step, mark in marks.items():
            if step in found.slots and (
                comparison.is_as_before(found.slots[step], mark) or id(found.slots[step]) == mark
            ):
                continue
            try:
                changed[step] = self._value_of(mark, values)
            except ResumeError:
                # A library replaces its own parts as it sees fit, and so does a tensor that moves to a GPU.
                if found.is_users and step[0] != "memory":
                    raise
                changed.pop(("memory", "layout"), None)
                if step[0] == "memory":
                    break
        order = [step for step in marks if slots.is_content(step) and (step in changed or step in found.slots)]
        has_other_contents = found.kind is Kind.BULK or any(map(slots.is_content, (*changed, *added)))
        return changed, added, order if has_other_contents else None

    def _value_of(self, mark: Mark, values: dict[int, Any]) -> Any:
        """Data that has been freed is made again."""
        if not isinstance(mark, int):
            return mark[1]
        if mark in values:
            return values[mark]
        if (seen := self._before.seen.get(mark)) is None:
            raise ResumeError("the stopped run has replaced one of the notebook's functions or modules")
        if seen.reference is not None and (value := seen.reference()) is not None:
            return value
        if mark in self._copies and seen.cls.__module__ in ("builtins", "numpy"):
            return values.setdefault(mark, self._copies[mark])
        if seen.kind is not Kind.HOLDER or seen.cls not in (dict, list, collections.OrderedDict):
            raise _refusal(seen.path)
        values[mark] = seen.cls()
        contents = {step: self._value_of(inner, values) for step, inner in seen.marks.items()}
        slots.assign(values[mark], contents, [], list(filter(slots.is_content, contents)))
        return values[mark]


def _refusal(path: Path) -> ResumeError:
    return ResumeError(f"the stopped run has changed `{slots.text_of(path)}`, which cannot be put back")
