"""Notices any change to the Python objects that a model's pickle was made of, and can take the change back."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import pickle
import random
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ... import _core

ABSENT = ...
"""Stands for the value of a name that its owner does not have. Unlike `object()`, it is itself after pickling."""
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8
_WITH_VISIBLE_STATE = (
    object, dict, list, set, tuple, frozenset, str, int, float, bytes, type, collections.OrderedDict,
    collections.defaultdict, collections.deque, types.FunctionType, types.CellType, types.SimpleNamespace,
    types.MethodType, types.BuiltinFunctionType, types.CodeType, types.ModuleType, types.MappingProxyType,
    functools.partial, weakref.ref, property, classmethod, staticmethod, torch.dtype, torch.device,
)  # fmt: skip


class ModelVariable(NamedTuple):
    """A name in a module or a class, with the value that it had at some moment."""

    owner: Any
    name: str
    value: Any

    @staticmethod
    def now(owner: Any, name: str) -> ModelVariable:
        return ModelVariable(owner, name, vars(owner).get(name, ABSENT))

    def is_current(self) -> bool:
        return vars(self.owner).get(self.name, ABSENT) is self.value

    def assign(self) -> None:
        if self.is_current():
            return
        if self.value is ABSENT:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.value)


def dictionary_of(owner: Any) -> dict[str, Any]:
    """The owner's real dictionary. For a class, `vars` gives only a proxy."""
    return gc.get_referents(vars(owner))[0] if isinstance(owner, type) else vars(owner)


def has_hidden_state(kind: type) -> bool:
    """Whether compiled code keeps part of such a value, as it does an array's numbers or a generator's state."""
    compiled = next(cls for cls in kind.__mro__ if cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE)
    return (
        compiled not in _WITH_VISIBLE_STATE or issubclass(kind, random.Random) or type(kind).__name__ == "pybind11_type"
    )


def _digest_of(value: Any) -> int | None:
    """None for a value that only the model's own pickler can send, such as a weak reference."""
    buffers: list[pickle.PickleBuffer] = []
    try:
        data = pickle.dumps(
            value.get_state().tolist() if type(value) is torch.Generator else value, 5, buffer_callback=buffers.append
        )
    except Exception:
        return None
    return hash((data, *(_core.hash_bytes(buffer.raw()) for buffer in buffers)))


class Watch:
    """Remembers the contents of some objects and variables, to name a change or take it back. It keeps them alive."""

    def __init__(self, objects: Iterable[Any], variables: list[ModelVariable]) -> None:
        self._variables = variables
        self._classes: dict[int, type] = {}
        self._hidden: list[tuple[Any, int]] = []
        watched, is_hidden = list[Any](), dict[type, bool]()
        for value in objects:
            kind = type(value)
            if issubclass(kind, type):
                self._classes[id(dictionary_of(value))] = value
                watched.append(dictionary_of(value))
                continue
            # Asking for an object's dictionary makes it, and the object refers to other things from then on.
            watched += [vars(value), value] if kind.__dictoffset__ else [value]
            if kind not in is_hidden:
                is_hidden[kind] = has_hidden_state(kind)
            if is_hidden[kind] and (digest := _digest_of(value)) is not None:
                self._hidden.append((value, digest))
        self._shallow = _core.ShallowWatch(watched)

    def _changed(self) -> list[tuple[Any, list[Any]]]:
        return [
            pair
            for pair in self._shallow.changed()
            if id(pair[0]) not in self._classes or not all(map(ModelVariable.is_current, self._members_then(*pair)))
        ]

    def _members_then(self, of_class: Mapping[str, Any], parts: list[Any]) -> list[ModelVariable]:
        """The class's names with their old values, in their old order. `__slotnames__` is only pickle's cache."""
        before, owner = dict(zip(parts[::2], parts[1::2], strict=True)), self._classes[id(of_class)]
        names = (name for name in {**before, **of_class} if name != "__slotnames__")
        return [ModelVariable(owner, name, before.get(name, ABSENT)) for name in names]

    def has_changed(self, apart_from: Sequence[Any] = ()) -> bool:
        return bool(self.name_a_change(apart_from))

    def name_a_change(self, apart_from: Sequence[Any] = ()) -> str:
        """Words for what has changed, or nothing. The attributes of the objects in `apart_from` do not count."""
        for variable in self._variables:
            if not variable.is_current():
                return f"`{variable.name}`"
        changed = self._changed()
        ignored = {id(vars(owner)) for owner in apart_from} if changed else set()
        for value, parts in changed:
            if id(value) in ignored:
                continue
            before = dict(zip(parts[::2], parts[1::2], strict=True)) if isinstance(value, dict) else {}
            names = (name for name in (value if before else ()) if before.get(name, ABSENT) is not value[name])
            name = next((name for name in names if isinstance(name, str) and name.isidentifier()), None)
            return f"a {type(value).__name__}" if name is None else f"`{name}`"
        return next((f"a {type(held).__name__}" for held, digest in self._hidden if _digest_of(held) != digest), "")

    def take_back(self) -> None:
        """Restores variables, attributes and containers. What compiled code keeps stays as it is."""
        for variable in self._variables:
            variable.assign()
        for value, parts in self._changed():
            self._refill(value, parts)

    def _refill(self, value: Any, parts: list[Any]) -> None:
        if id(value) in self._classes:
            # One assignment may undo a later member: from Python 3.13 on, `__module__` deletes `__firstlineno__`.
            for variable in self._members_then(value, parts):
                variable.assign()
        elif isinstance(value, dict):
            value.clear()
            for key, item in zip(parts[::2], parts[1::2], strict=True):
                value[key] = item
        elif isinstance(value, list):
            value[:] = parts
        elif type(value) is set:
            value.clear()
            value.update(part for part in parts if part is not set)
        elif type(value) is collections.deque:
            value.clear()
            value.extend(part for part in parts if part is not collections.deque)
        elif type(value) is types.CellType and parts:
            value.cell_contents = parts[0]

    @contextlib.contextmanager
    def as_it_was(self) -> Iterator[None]:
        changed = [self._classes.get(id(value), value) for value, _ in self._changed()]
        present = Watch(changed, [ModelVariable.now(owner, name) for owner, name, _ in self._variables])
        try:
            self.take_back()
            yield
        finally:
            self.take_back()
            present.take_back()
