"""What a value of the user's looked like, in enough detail to say later what was changed in it.

An outline keeps no data alive: it has only numbers, texts and code, and the address and digest of anything else.
"""

from __future__ import annotations

import collections
import contextlib
import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from ...changes.edits import Mark, Path, Step, attributes_of, entries_of, follow, is_same, read
from ...changes.watching import IGNORED_NAMES
from ...common.installed import is_users_module
from ...common.kinds import has_only_attributes, instance_of
from ...transfer import fingerprints
from ...transfer.references import SCALARS

_DEEPEST = 16
_WIDEST = 1000
_MOST_PARTS = 20_000


@dataclass(eq=False)
class Part:
    """One node of an outline: a value or something inside it, with either its own parts or a digest."""

    token: Any
    """The value itself if it is a number, a text or code, and otherwise its address and type."""
    parts: dict[Step, Part] | None = None
    digest: int | None = None
    """The digest of a value that is taken as a whole, if it can be pickled."""


class Outliner:
    """Outlines and compares values in one pass, during which none of them changes."""

    def __init__(self, known: Mapping[int, Part] | None = None) -> None:
        """The `known` objects, by id, keep their outlines."""
        self.made: dict[int, Part] = dict(known or {})
        self._compared: set[Part] = set()
        self._digests: dict[int, int | None] = {}
        self._room = _MOST_PARTS

    def outline(self, value: Any, depth: int = 0) -> Part:
        if type(value) in SCALARS:
            return Part(value)
        if id(value) in self.made:
            return self.made[id(value)]
        part = self.made[id(value)] = Part(_token_of(value))
        parts = self._parts_of(value) if depth < _DEEPEST and self._room > 0 else None
        if instance_of(value, "torch.nn", "Parameter"):
            part.digest = self._digest_of(value)
        if parts is not None:
            self._room -= len(parts)
            part.parts = {}
            part.parts.update((step, self.outline(inner, depth + 1)) for step, inner in parts.items())
        # A bound method gets no digest if its object is outlined: its pickle would change with any part of that object.
        elif (
            depth and not self._is_method_of_outlined(value) and (not _is_code(value) or _is_notebooks_function(value))
        ):
            part.digest = self._digest_of(value)
        return part

    def _is_method_of_outlined(self, value: Any) -> bool:
        return type(value) is MethodType and id(value.__self__) in self.made

    def differences(self, part: Part, value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
        """Each place in `value` that differs from the outline `part`, with the place's current value."""
        if (
            not is_same(part.token, _token_of(value))
            or part.digest is not None
            and part.digest != self._digest_of(value)
        ):
            yield path, value
        elif part.parts is not None and part not in self._compared:
            self._compared.add(part)
            yield from self._differences_inside(part.parts, value, path)

    def _differences_inside(self, old: dict[Step, Part], value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
        new = self._parts_of(value, is_outlined=True) or {}
        found = [
            difference
            for step in old
            if step in new
            for difference in self.differences(old[step], new[step], (*path, step))
        ]
        is_replaced = any(len(where) == len(path) + 1 for where, _ in found)
        if type(value) is tuple:
            yield from [(path, value)] if is_replaced else found
        elif type(value) in (list, collections.deque) and len(new) != len(old):
            if len(new) < len(old) or is_replaced:
                yield (*path, Step("contents")), tuple(value)
            else:
                yield from [*found, ((*path, Step("more")), tuple(value)[len(old) :])]
        else:
            yield from found
            yield from (((*path, step), Mark.ABSENT) for step in old if step not in new)
            yield from (((*path, step), inner) for step, inner in new.items() if step not in old)

    def _parts_of(self, value: Any, is_outlined: bool = False) -> dict[Step, Any] | None:
        """The value's parts, or None if it is taken as a whole. A value that `is_outlined` has parts at any size."""
        kind: Any = type(value := entries_of(value))
        parts = {}
        if kind in (list, tuple, collections.deque, set) or issubclass(kind, dict):
            keys = dict.keys(value) if issubclass(kind, dict) else value if kind is set else ()
            if not is_outlined and (len(keys or value) > _WIDEST or not all(map(_is_key, keys))):
                return None
            if kind is set:
                return {Step("member", member): True for member in value}
            pairs = dict.items(value) if issubclass(kind, dict) else enumerate(value)
            parts = {Step("item", key): item for key, item in pairs}
        elif instance_of(value, "torch.nn", "Parameter"):
            return {Step("property", "requires_grad"): value.requires_grad}
        elif kind is CellType:
            with contextlib.suppress(ValueError):
                return {Step("property", "cell_contents"): value.cell_contents}
            return {}
        elif _is_code(value) or not (_is_open(value) or _is_pickled_by_attributes(kind)):
            return None
        named = (attributes_of(value) or {}).items()
        return parts | {Step("attribute", name): attribute for name, attribute in named if name not in IGNORED_NAMES}

    def _digest_of(self, value: Any) -> int | None:
        if id(value) not in self._digests:
            self._digests[id(value)] = None
            # A parameter may refuse `detach`, as a lazy module's does before its first call. It then has no digest.
            with contextlib.suppress(Exception):
                # Freezing a parameter is a change of its own, which leaves its numbers alone.
                is_parameter = instance_of(value, "torch.nn", "Parameter")
                whole = [value.detach(), value.grad, vars(value)] if is_parameter else value
                self._digests[id(value)] = fingerprints.of_pickle(whole)
        return self._digests[id(value)]


def accept(part: Part, path: Path, start: Any, outliner: Outliner) -> None:
    """Makes the outline of `start` agree with the current value at the end of `path`."""
    owner = follow(start, path[:-1])
    parts: Any = part.parts
    for step in path[:-1]:
        parts = parts[step].parts
    if path[-1].kind == "contents":
        parts.clear()
    is_of_list = path[-1].kind in ("contents", "more")
    for step in [Step("item", index) for index in range(len(parts), len(owner))] if is_of_list else path[-1:]:
        if (now := read(owner, step)) is Mark.ABSENT:
            del parts[step]
        else:
            parts[step] = outliner.outline(now, len(path))


def paths_in(part: Part) -> dict[int, Path]:
    """By id, the shortest way to each object in the outline."""
    paths: dict[int, Path] = {}
    pending: list[tuple[Part, Path]] = [(part, ())]
    for outer, path in pending:
        if type(outer.token) is tuple and paths.setdefault(outer.token[0], path) is path:
            pending += ((inner, (*path, step)) for step, inner in (outer.parts or {}).items())
    return paths


def token_at(part: Part | None, path: Path) -> Any:
    for step in path:
        part = part and (part.parts or {}).get(step)
    return Mark.ABSENT if part is None else part.token


def stands_for(token: Any, value: Any) -> bool:
    return is_same(token, _token_of(value)) and not _is_code(value)


def _is_code(value: Any) -> bool:
    kind = type(value)
    is_descriptor = kind in (property, classmethod, staticmethod) or kind.__name__.endswith("_descriptor")
    return is_descriptor or issubclass(kind, type | FunctionType | ModuleType | type(len) | enum.Enum)


def _token_of(value: Any) -> Any:
    return value if type(value) in SCALARS or _is_code(value) else (id(value), type(value))


def _is_key(key: Any) -> bool:
    """Whether the receiver finds its own entry under a copy of the key."""
    return type(key) in SCALARS or _is_code(key) or (type(key) is tuple and all(map(_is_key, key)))


def _is_open(value: Any) -> bool:
    """Whether the object's attributes can change one by one. Other objects tie theirs by rules that we cannot know."""
    kind = type(value)
    if kind is SimpleNamespace or (has_only_attributes(kind) and is_users_module(kind.__module__)):
        return True
    records = (("argparse", "Namespace"), ("torch.nn", "Module"), ("torch.optim", "Optimizer"))
    is_record = hasattr(kind, "__dataclass_fields__") and has_only_attributes(kind)
    return is_record or any(instance_of(value, *record) for record in records)


def _is_pickled_by_attributes(kind: Any) -> bool:
    is_default = all(
        getattr(kind, method) is getattr(object, method) for method in ("__reduce_ex__", "__reduce__", "__getstate__")
    )
    return is_default and has_only_attributes(kind)


def _is_notebooks_function(value: Any) -> bool:
    return type(value) is FunctionType and value.__module__ == "__main__"
