"""The notebook's own copy of each name that a group's ranks have, and what has become of it since the two last met."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from typing import Any

from ..changes import outline
from ..changes.edits import Edit, Path
from ..changes.outline import Outliner, Part
from ..transfer import references
from ..transfer.scan import Scan, scan


@dataclass
class _Copy:
    binding: references.Reference
    digest: int | None
    part: Part | None
    is_assigned_since: bool = False
    """Identity does not show `step = 0` being run again."""
    may_have_changed: bool = False


class Copies:
    def __init__(self) -> None:
        self._by_name: dict[str, _Copy] = {}
        self._parts: weakref.WeakValueDictionary[int, Part] = weakref.WeakValueDictionary()
        """By id. An object that two names share has one outline, so that each edit to it is sent once."""

    def after_plain_code(self, assigned: Set[str]) -> None:
        for name, copy in self._by_name.items():
            copy.may_have_changed = True
            copy.is_assigned_since |= name in assigned

    def note(self, values: Mapping[str, Any], scans: Mapping[str, Scan], known: Iterable[int] = ()) -> None:
        """The ranks have just got or given these. They already had the `known` objects, by id."""
        outliner = Outliner(known={at: self._parts[at] for at in known if at in self._parts})
        for name, value in values.items():
            found, part = scans.get(name), None
            if found is not None and found.objects and name.isidentifier():
                with contextlib.suppress(Exception):
                    part = outliner.outline(value)
            self._by_name[name] = _Copy(_reference_to(value), None if found is None else found.digest, part)
        self._parts.update(outliner.made)

    def note_assigned_by_ranks(self, name: str, value: Any) -> None:
        """What the notebook did to the name before now is outdated."""
        copy = self._by_name.get(name)
        if copy is None or copy.may_have_changed or copy.binding() is not value:
            found = {}
            with contextlib.suppress(Exception):
                found[name] = scan(value, compare=True)
            if copy is None or copy.binding() is not value or copy.digest != (name in found and found[name].digest):
                return self.note({name: value}, found)
        copy.is_assigned_since = copy.may_have_changed = False

    def is_rebound(self, name: str, value: Any) -> bool:
        return name in self._by_name and self._by_name[name].binding() is not value

    def is_assigned(self, name: str, value: Any) -> bool:
        return self.is_rebound(name, value) or (name in self._by_name and self._by_name[name].is_assigned_since)

    def is_changed(self, name: str, value: Any) -> bool:
        """In place."""
        copy = self._by_name.get(name)
        if copy is not None and copy.may_have_changed and copy.digest is not None:
            with contextlib.suppress(Exception):
                copy.may_have_changed = copy.digest != scan(value, compare=True).digest
                return copy.may_have_changed
        return False

    def edits_to(self, values: Mapping[str, Any]) -> dict[str, list[Edit]]:
        """For those whose changes can be made to the ranks' copies too, whatever the ranks have done to those."""
        outliner, found = Outliner(), {}
        for name, value in values.items():
            part = self._by_name[name].part if name in self._by_name else None
            if part is not None and part.parts is not None and not self.is_rebound(name, value):
                differences = list(outliner.differences(part, value))
                if all(_can_be_merged(part, path, now) for path, now in differences):
                    found[name] = [Edit(name, path, now) for path, now in differences]
        return found

    def note_merged(self, name: str, value: Any, edits: list[Edit], found: Scan, known: Iterable[int]) -> None:
        copy, outliner = self._by_name[name], Outliner(known={at: self._parts[at] for at in known if at in self._parts})
        assert copy.part is not None
        for edit in edits:
            outline.accept(copy.part, edit.path, value, outliner)
        self._parts.update(outliner.made)
        copy.digest, copy.may_have_changed = found.digest, False


def _reference_to(value: Any) -> references.Reference:
    return (lambda: value) if type(value) in (bool, int, float, type(None)) else references.to(value)


def _can_be_merged(part: Part, path: Path, now: Any) -> bool:
    """Not so a list that was reordered or shortened, or an array that was written to."""
    return bool(path) and path[-1].kind != "contents" and not outline.stands_for(outline.token_at(part, path), now)
