"""The notebook's copy of each name that a group's ranks have, and how it has changed since both were last the same."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from ...changes.edits import Edit, Path, follow
from ...common.kinds import instance_of
from ...common.private_names import relied_on
from ...transfer import fingerprints, references
from ...transfer.scan import Scan
from ..text.writes import Write
from . import outline
from .outline import Outliner, Part


@dataclass
class _Copy:
    """One name's value in the notebook as it was when the ranks last had the same, and what has touched it since."""

    binding: references.Reference
    digest: int | None
    part: Part | None
    is_assigned_since: bool = False
    """Whether a plain cell has assigned the name. Running `step = 0` again leaves the same object in `binding`."""
    may_have_changed: bool = False
    versions: list[tuple[references.Reference, int]] = field(default_factory=list)
    """Each of the value's tensors, with how often it had been written to."""
    written: dict[Path, Write] = field(default_factory=dict)

    def is_overwritten(self) -> bool:
        """Whether the value has to replace the ranks' copy even if it is equal to what it was, as after a reset."""
        is_cleared = any(path[-1].kind == "contents" for path in self.written)
        return is_cleared or any(
            _version_of(reference()) not in (version, None) for reference, version in self.versions
        )


class NotebookCopies:
    """Tells for each name whether the notebook has assigned or changed it, and which changes can go as edits."""

    def __init__(self) -> None:
        self._by_name: dict[str, _Copy] = {}
        self._parts: weakref.WeakValueDictionary[int, Part] = weakref.WeakValueDictionary()
        """The outlines by id. An object that two names share has one outline, so that each edit to it is sent once."""

    def after_plain_code(self) -> None:
        for copy in self._by_name.values():
            copy.may_have_changed = True

    def note_effects(self, assigned: Set[str], written: Set[Write]) -> None:
        written = {write for write in written if write[0] in self._parts}
        for name, copy in self._by_name.items():
            copy.is_assigned_since |= name in assigned
            paths = outline.paths_in(copy.part) if written and copy.part else {}
            copy.written |= {(*paths[address], step): (address, step) for address, step in written if address in paths}

    def is_written(self, name: str) -> bool:
        copy = self._by_name.get(name)
        return copy is not None and copy.may_have_changed and (bool(copy.written) or copy.is_overwritten())

    def note(self, values: Mapping[str, Any], scans: Mapping[str, Scan], known: Iterable[int] = ()) -> None:
        """Notes values that the ranks have just got or given. The ranks already had the `known` objects, by id."""
        outliner = Outliner(known={address: self._parts[address] for address in known if address in self._parts})
        for name, value in values.items():
            found, part = scans.get(name), None
            if found is not None and found.objects and name.isidentifier():
                # Outlining may run the value's own code. Without an outline, a changed value is sent whole.
                with contextlib.suppress(Exception):
                    part = outliner.outline(value)
            self._by_name[name] = _Copy(_reference_to(value), None if found is None else found.digest, part)
            if found:
                self._by_name[name].versions = [
                    (reference, version)
                    for reference in found.objects.values()
                    if (version := _version_of(reference())) is not None
                ]
        self._parts.update(outliner.made)

    def note_assigned_by_ranks(self, name: str, value: Any) -> None:
        """Notes that the ranks have assigned the name, which outdates all that the notebook did to it earlier."""
        copy = self._by_name.get(name)
        if copy is None or copy.may_have_changed or copy.binding() is not value:
            found = fingerprints.with_objects(value)
            if (
                copy is None
                or self.is_written(name)
                or copy.binding() is not value
                or found is None
                or copy.digest != found.digest
            ):
                return self.note({name: value}, {name: found} if found else {})
        copy.is_assigned_since = copy.may_have_changed = False

    def is_rebound(self, name: str, value: Any) -> bool:
        return name in self._by_name and self._by_name[name].binding() is not value

    def is_assigned(self, name: str, value: Any) -> bool:
        return self.is_rebound(name, value) or (name in self._by_name and self._by_name[name].is_assigned_since)

    def is_changed(self, name: str, value: Any) -> bool:
        """Whether the notebook has changed the value in place."""
        if self.is_written(name):
            return True
        copy = self._by_name.get(name)
        if copy is None or not copy.may_have_changed or copy.digest is None:
            return False
        if (digest := fingerprints.of_pickle(value)) is None:
            return False
        copy.may_have_changed = digest != copy.digest
        return copy.may_have_changed

    def edits_to(self, values: Mapping[str, Any]) -> dict[str, list[Edit]]:
        """The edits for each value whose changes can be made to the ranks' copy, whatever the ranks have done to it."""
        found: dict[str, list[Edit]] = {}
        edited: set[tuple[Part, Path]] = set()
        for name, value in values.items():
            copy = self._by_name.get(name)
            if copy is None or copy.part is None or self.is_rebound(name, value) or copy.is_overwritten():
                continue
            # An outliner reports each object once, and every name that holds a changed object has to learn of it.
            differences = dict(Outliner().differences(copy.part, value))
            if copy.part.parts is None or not all(_can_be_merged(copy.part, *pair) for pair in differences.items()):
                continue
            places = {path: (_part_at(copy.part, path[:-1]), path[-1:]) for path in differences}
            own = {path: now for path, now in differences.items() if places[path] not in edited}
            edited.update(places.values())
            found[name] = [Edit(name, *pair) for pair in (_numbers_at(copy.written, value) | own).items()]
        return found

    def note_merged(self, name: str, value: Any, edits: list[Edit], found: Scan, known: Iterable[int]) -> None:
        copy = self._by_name[name]
        outliner = Outliner(known={address: self._parts[address] for address in known if address in self._parts})
        assert copy.part is not None
        for edit in edits:
            outline.accept(copy.part, edit.path, value, outliner)
        self._parts.update(outliner.made)
        copy.digest, copy.may_have_changed, sent = found.digest, False, set(copy.written.values())
        if sent:
            for other in self._by_name.values():
                other.written = {path: write for path, write in other.written.items() if write not in sent}


def _part_at(part: Part, path: Path) -> Part:
    for step in path:
        assert part.parts is not None
        part = part.parts[step]
    return part


def _numbers_at(paths: Iterable[Path], value: Any) -> dict[Path, Any]:
    """The numbers and texts at the paths. Any other object that is still the same is compared in its own right."""
    found = {}
    for path in paths:
        with contextlib.suppress(LookupError, TypeError):
            found[path] = follow(value, path)
    return {path: held for path, held in found.items() if type(held) in references.SCALARS}


def _version_of(value: Any) -> int | None:
    # A tensor from inference mode keeps no count.
    with relied_on("torch", "a group misses a reset of a tensor to its old numbers"), contextlib.suppress(RuntimeError):
        return value._version if instance_of(value, "torch", "Tensor") else None
    return None


def _reference_to(value: Any) -> references.Reference:
    return (lambda: value) if type(value) in (bool, int, float, type(None)) else references.to(value)


def _can_be_merged(part: Part, path: Path, now: Any) -> bool:
    """Whether a difference can go as an edit. A reordered or shortened list cannot, nor an array that was written."""
    return bool(path) and path[-1].kind != "contents" and not outline.stands_for(outline.token_at(part, path), now)
