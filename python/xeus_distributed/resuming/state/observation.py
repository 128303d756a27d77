"""How things stood as a loop began. It keeps only plain data alive, so that a fold's model is freed as it always is."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Set
from typing import Any, NamedTuple

from ...common.secret_texts import is_key, is_name_of_secret, may_be_secret
from . import bulk
from .kinds import Kind
from .rows import Rows
from .slots import Path, Slots, Step
from .walk import Found, Walk

Mark = int | tuple[type, Any]
"""What a slot held: an object's id, or else an atom or a tuple of atoms, after its class."""
_SHORTEST_SECRET = 8
_LONGEST_CONSTANT = _MOST_SECRETS = 100


class Seen(NamedTuple):
    """What an observation keeps of one object, without keeping it alive."""

    cls: type
    kind: Kind
    reference: weakref.ref[Any] | None
    path: Path
    marks: dict[Step, Mark]
    digest: bulk.Digest | None
    is_needed: bool


def mark_of(value: Any, walk: Walk) -> Mark:
    return (type(value), value) if _is_constant(value, walk) else id(value)


def _is_constant(value: Any, walk: Walk) -> bool:
    if type(value) is tuple:
        return len(value) < _LONGEST_CONSTANT and all(_is_constant(item, walk) for item in value)
    return walk.sorter.kind_of(value) is Kind.ATOM


class Observation:
    """What a walk found as a loop began: ids, digests and paths, with which a later walk is compared."""

    def __init__(self, walk: Walk) -> None:
        self.seen: dict[int, Seen] = {}
        self.bystanders = walk.bystanders
        self.variables = {key: mark_of(value, walk) for key, value in walk.variables.items()}
        self.texts: dict[str, Path] = {}
        """A path to each text, since a text that was there before may be a secret and must not be stored."""
        self.keys: set[str] = set()
        """Those of the texts that give themselves away as secrets."""
        self.possible_secrets: list[str] = []
        """The first few that may be secrets, which must not be stored inside a longer text either."""
        self.rows: dict[int, Rows] = {}
        """By the address of their container."""
        for address, found in walk.found.items():
            is_plain = type(found.value) in (dict, list, tuple)
            if is_plain and found.digest is not None and (rows := Rows(found.value, found.digest)).all:
                self.rows[address] = rows
            reference = None
            with contextlib.suppress(TypeError):
                reference = weakref.ref(found.value)
            marks = {step: mark_of(part, walk) for step, part in found.slots.items()}
            self.seen[address] = Seen(
                type(found.value), found.kind, reference, found.path, marks, found.digest, found.is_needed
            )
        for (namespace, name), value in walk.variables.items():
            if (namespace, name) not in walk.assigned and (namespace, name) not in walk.bystanders:
                self._note_texts(namespace, {("item", name): value})
        for address, found in walk.found.items():
            if not issubclass(type(found.value), set) and address not in walk.bystanders:
                self._note_texts(found.path, found.slots)

    def _note_texts(self, holder: Path, slots: Slots) -> None:
        for step, part in slots.items():
            if type(part) is str and len(part) >= _SHORTEST_SECRET:
                self.texts.setdefault(part, (holder, step))
                if is_key(part) and is_name_of_secret(str(step[1])):
                    self.keys.add(part)
                if len(self.possible_secrets) < _MOST_SECRETS and may_be_secret(str(step[1]), part):
                    self.possible_secrets.append(part)


class Comparison:
    """Tells which of the objects of a later walk are old ones, and which of their slots have changed.

    A list or dict takes no weak reference, and a new one often has the address of a dead one. It passes for that one
    only in that one's place, or with most of its contents, and then it comes to the same.
    """

    def __init__(self, before: Observation, now: Walk, replayed: Set[int] = frozenset()) -> None:
        """`replayed` has the ids of iterators that a later run brings to the same place by itself."""
        self._before, self._now, self._replayed = before, now, replayed
        self._is_old: dict[int, bool] = {}

    def found_at(self, address: int) -> Found | None:
        return self._now.found.get(address)

    def is_same_object(self, found: Found) -> bool:
        if not self._has_old_address(found):
            return False
        seen = self._before.seen[id(found.value)]
        if seen.reference is not None or not issubclass(seen.cls, dict | list) or id(found.value) in self._in_place:
            return True
        marks = seen.marks
        kept = sum(mark_of(part, self._now) == marks.get(step) for step, part in found.slots.items())
        return 2 * kept > len(marks) or seen.kind is found.kind is Kind.BULK

    @functools.cached_property
    def _in_place(self) -> set[int]:
        """The ids that a variable or a holder has, and had before."""
        before = self._before
        held = {id(value) for key, value in self._now.variables.items() if before.variables.get(key) == id(value)}
        for found in filter(self._has_old_address, self._now.found.values()):
            earlier = {mark for mark in before.seen[id(found.value)].marks.values() if type(mark) is int}
            held |= earlier.intersection(map(id, found.slots.values()))
        return held

    def _has_old_address(self, found: Found) -> bool:
        seen = self._before.seen.get(id(found.value))
        if seen is None or (seen.reference is not None and seen.reference() is not found.value):
            return False
        return seen.reference is not None or seen.cls is type(found.value)

    def is_old(self, value: Any) -> bool:
        """Whether a later run has the object too as the loop begins, and can give it its present state."""
        if id(value) not in self._is_old and (found := self._now.found.get(id(value))) is not None:
            self._is_old[id(value)] = is_same = self.is_same_object(found)
            if is_same and (found.kind is Kind.FROZEN or not self._is_whole_unchanged(found)):
                self._is_old[id(value)] = self._can_be_updated(found)
        return self._is_old.get(id(value), False)

    def _is_whole_unchanged(self, found: Found) -> bool:
        return id(found.value) in self._replayed or found.digest == self._before.seen[id(found.value)].digest

    def _can_be_updated(self, found: Found) -> bool:
        if found.kind is Kind.FROZEN:
            return not self.changed_slots(found) and not self.removed_slots(found)
        # A container may have shrunk until it is no longer read as a whole.
        return found.kind is Kind.HOLDER or (
            found.kind is Kind.BULK and bulk.can_be_refilled(found.value, self._now.sorter)
        )

    def has_new_contents(self, found: Found) -> bool:
        return found.kind is Kind.BULK and not self._is_whole_unchanged(found)

    def has_changed(self, found: Found) -> bool:
        """For an object that was observed."""
        return bool(self.has_new_contents(found) or self.changed_slots(found) or self.removed_slots(found))

    def changed_rows(self) -> dict[int, Rows]:
        """Those that have been changed in place, of which a container that is as before has none."""
        return {
            address: rows
            for address, rows in self._before.rows.items()
            if (found := self._now.found.get(address)) is None or found.digest != rows.digest
            if rows.have_changed()
        }

    def is_as_before(self, value: Any, mark: Mark | None) -> bool:
        if mark_of(value, self._now) != mark:
            return False
        return type(mark) is not int or id(value) not in self._now.found or self.is_old(value)

    def changed_slots(self, found: Found) -> Slots:
        marks = self._before.seen[id(found.value)].marks
        return {step: part for step, part in found.slots.items() if not self.is_as_before(part, marks.get(step))}

    def removed_slots(self, found: Found) -> list[Step]:
        return [step for step in self._before.seen[id(found.value)].marks if step not in found.slots]
