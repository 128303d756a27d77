"""Installed modules as their imports left them, which shows what has changed since but not who changed it."""

from __future__ import annotations

import collections
import operator
import sys
from collections.abc import Iterator
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, NamedTuple

from .. import _core
from .edits import Kept, Mark, Path, Step, attributes_of, entries_of, is_same, place_of
from .ownership import is_left_alone

_WITHOUT_PARTS = frozenset(
    {str, int, float, bool, bytes, tuple, frozenset, type(None), property, classmethod, staticmethod, ModuleType}
    | {BuiltinFunctionType, GetSetDescriptorType, MemberDescriptorType}
)
_OF_PYTHON = frozenset({"__builtins__", "__spec__", "__loader__", "__annotations__", "__dataclass_fields__", "__all__"})
_KINDS: dict[type, Any] = {list: "contents", collections.deque: "contents", set: "member"}
_IMMUTABLE_TYPE = 1 << 8
_DEEPEST = 5
_WIDEST = 200
"""The most items that are looked into. A larger container is watched itself, and its items are not."""


class Node(NamedTuple):
    """A module, class, object or container that is watched."""

    owner: Any
    kind: Any
    """The kind of the steps to the owner's parts."""
    module: str
    parent: Node | None
    key: Any
    """The node's key in the parent."""

    @property
    def path(self) -> Path:
        return () if self.parent is None else (*self.parent.path, Step(self.parent.kind, self.key))

    @property
    def line(self) -> list[Node]:
        """This node and the nodes that hold it."""
        return [self, *(self.parent.line if self.parent else ())]


class Difference(NamedTuple):
    node: Node
    step: Step
    before: Any
    now: Any


class Baseline:
    def __init__(self) -> None:
        self._nodes: list[Node] = []
        self._containers: list[Any] = []
        self._watched = _core.WatchList()
        self._dropped: set[int] = set()
        self._positions: dict[int, int] = {}
        """The index in `_nodes`, by the id of each owner and each container."""
        self._modules: set[str] = set()

    def node_of(self, value: Any) -> Node | None:
        position = self._positions.get(id(value))
        return None if position is None else self._nodes[position]

    def add(self, name: str) -> None:
        if name in self._modules:
            self._drop(name)
        if not is_left_alone(name) and name in sys.modules:
            self._modules.add(name)
            self._watch(sys.modules[name], name, None, None, 0)

    def _drop(self, name: str) -> None:
        for position, node in enumerate(self._nodes):
            if node.module == name:
                self._positions.pop(id(node.owner), None)
                self._positions.pop(id(self._containers[position]), None)
                self._dropped.add(position)

    def _watch(self, value: Any, module: str, parent: Node | None, key: Any, depth: int) -> None:
        main = vars(sys.modules["__main__"])
        for kind, container in _containers_of(value):
            if id(container) in self._positions:
                continue
            node, contents = Node(value, kind, module, parent, key), _contents_of(container)
            position = self._positions[id(value)] = self._positions[id(container)] = len(self._nodes)
            self._nodes.append(node)
            self._containers.append(container)
            self._watched.add(container, contents)
            is_table = kind in ("attribute", "item")
            start = len(contents) // 2 if is_table else 0
            descends = is_table and depth < _DEEPEST and (kind == "attribute" or start <= _WIDEST)
            for index, part in enumerate(contents[start:]):
                if (sort := type(part)) in _WITHOUT_PARTS:
                    continue
                if part.__globals__ is main if sort is FunctionType else _is_notebooks_class(part):
                    # No import can have put the notebook's code there, so this place was changed before anyone looked.
                    kept = self._watched.expected(position)
                    self._watched.expect(position, (*kept[: start + index], object(), *kept[start + index + 1 :]))
                elif descends and (sort is not FunctionType or (part.__closure__ and not depth)):
                    self._descend(part, node, contents[index], depth + 1)

    def _descend(self, part: Any, node: Node, key: Any, depth: int) -> None:
        if id(part) in self._positions or not issubclass(type(key), str | type) or issubclass(type(part), ModuleType):
            return
        if type(key) is str and (key in _OF_PYTHON or (depth == 1 and is_left_alone(f"{node.module}.{key}"))):
            return
        if not _belongs_elsewhere(part, node.module):
            self._watch(part, node.module, node, key, depth)

    def changed_contents(self) -> dict[int, tuple[Any, ...]]:
        return {at: _contents_of(self._containers[at]) for at in self._watched.changed() if at not in self._dropped}

    def accept_since(self, earlier: dict[int, tuple[Any, ...]]) -> None:
        """Makes all that has changed since `changed_contents` gave `earlier` a part of the baseline."""
        for position, now in self.changed_contents().items():
            node, before = self._nodes[position], earlier.get(position)
            if before is None:
                self._watched.expect(position, now)
            elif node.kind == "contents":
                had = set(map(id, before))
                self._watched.expect(
                    position, (*self._watched.expected(position), *(one for one in now if id(one) not in had))
                )
            elif len(before) != len(now) or not all(map(operator.is_, before, now)):
                # A place that had been changed before still holds that change, in whatever the import made of it.
                changed = {one.step.key for one in _compare(node, self._watched.expected(position), before)}
                new = (one for one in _compare(node, before, now) if one.step.key not in changed)
                self._accept(position, {one.step.key: one.now for one in new})

    def differences(self) -> list[Difference]:
        found: list[Difference] = []
        for position, contents in self.changed_contents().items():
            found += _compare(self._nodes[position], self._watched.expected(position), contents)
        cut = {(id(one.node), one.step.key) for one in found if one.node.kind in ("attribute", "item")}
        return [
            one
            for one in found
            if cut.isdisjoint((id(node.parent), node.key) for node in one.node.line)
            and not is_left_alone(place_of(one.node.module, (*one.node.path, one.step)))
        ]

    def accept(self, difference: Difference) -> None:
        """Makes the place's current value a part of the baseline."""
        position = self._positions[id(dict(_containers_of(difference.node.owner))[difference.node.kind])]
        if difference.node.kind == "contents":
            self._watched.expect(position, tuple(self._containers[position]))
        else:
            self._accept(position, {difference.step.key: difference.now})

    def _accept(self, position: int, entries: dict[Any, Any]) -> None:
        kind = self._nodes[position].kind
        table = _as_table(kind, self._watched.expected(position)) | entries
        table = {key: value for key, value in table.items() if value is not Mark.ABSENT}
        self._watched.expect(position, tuple(table) if kind == "member" else _contents_of(table))


def _containers_of(value: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if kind in _KINDS:
        yield _KINDS[kind], value
    elif issubclass(kind, dict) or (kind is MappingProxyType and type(entries_of(value)) is dict):
        yield "item", entries_of(value)
    is_fixed = issubclass(kind, type) and value.__flags__ & _IMMUTABLE_TYPE
    # What a weak container holds is a note about other objects, and never a setting.
    if not is_fixed and "Weak" not in kind.__name__ and (attributes := attributes_of(value)) is not None:
        yield "attribute", attributes


def _is_notebooks_class(value: Any) -> bool:
    return issubclass(type(value), type) and getattr(value, "__module__", None) == "__main__"


def _belongs_elsewhere(value: Any, module: str) -> bool:
    """A class is watched under its own module, which any rank that uses the class has imported."""
    kind = type(value)
    if not issubclass(kind, type):
        return is_left_alone(f"{kind.__module__}.{kind.__name__}")
    home = getattr(value, "__module__", None)
    return (
        home != module
        and type(home) is str
        and (attributes_of(sys.modules.get(home)) or {}).get(value.__name__) is value
    )


def _contents_of(container: Any) -> tuple[Any, ...]:
    if issubclass(type(container), dict):
        return (*dict.keys(container), *dict.values(container))
    return tuple(container)


def _as_table(kind: str, contents: tuple[Any, ...]) -> dict[Any, Any]:
    if kind == "member":
        return dict.fromkeys(contents, True)
    return dict(zip(contents[: len(contents) // 2], contents[len(contents) // 2 :], strict=True))


def _compare(node: Node, before: tuple[Any, ...], now: tuple[Any, ...]) -> Iterator[Difference]:
    if node.kind == "contents":
        positions = {id(one): Kept(position) for position, one in enumerate(before)}
        yield Difference(node, Step("contents"), Mark.ABSENT, tuple(positions.get(id(one), one) for one in now))
        return
    old, new = _as_table(node.kind, before), _as_table(node.kind, now)
    for key in old | new:
        if not is_same(was := old.get(key, Mark.ABSENT), value := new.get(key, Mark.ABSENT)):
            yield Difference(node, Step(node.kind, key), was, value)
