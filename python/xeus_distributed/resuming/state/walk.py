"""Every object that a loop can reach from the names in its code."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Iterable, Mapping, Set
from importlib import import_module
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ...common import stores
from ...common.frame_locals import FrameLocals
from ...common.installed import is_users_module
from ...common.kinds import instance_of
from ...transfer import frameworks
from ...transfer.garbage import collection_paused
from ...transfer.names import names_in
from . import behind, bulk, slots
from .figures import OpenFigures
from .kinds import CONTAINERS, Kind, Sorter
from .slots import Path, Slots

LOCALS, GIVEN, FIGURES = "<locals>", "<given>", "<figures>"
Root = tuple[Any, tuple[Any, slots.Step]]
"""An object with its path."""
_REACH_ANY_GLOBAL = {"globals", "eval", "exec", "vars"}


class Scope(NamedTuple):
    """The variables of one loop."""

    globals: dict[str, Any]
    frame: FrameType | None = None
    """The call of a function, whose own variables hide the globals."""
    reads: Set[str] = frozenset()
    """The names that a turn may read before it has assigned them."""
    assigned: Set[str] = frozenset()
    given: Mapping[str, Any] = {}
    """Objects of a framework's loop, by a name for messages."""

    @property
    def module(self) -> str:
        return str(self.globals.get("__name__"))

    def namespace_of(self, name: str) -> str:
        code = None if self.frame is None else self.frame.f_code
        is_local = code is not None and name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
        return LOCALS if is_local else self.module

    def variables(self, namespace: str) -> Any:
        """A live mapping of the namespace: assigning to an item assigns the variable."""
        if namespace == LOCALS and self.frame is not None:
            return FrameLocals(self.frame)
        if namespace == GIVEN:
            return self.given
        if namespace == FIGURES:
            return OpenFigures()
        return self.globals if namespace == self.module else vars(import_module(namespace))


def users_names_in(namespace: dict[str, Any]) -> list[str]:
    of_shell = getattr(stores.running_shell(), "user_ns_hidden", {})
    return [name for name in sorted(namespace) if not name.startswith("_") and name not in of_shell]


class Found(NamedTuple):
    """An object that a walk has reached, with the path to it and its state."""

    value: Any
    kind: Kind
    path: Path
    slots: Slots
    digest: bulk.Digest | None
    is_users: bool
    """Whether the object is of one of the user's classes, or is a container that such an object or a variable has."""
    is_weight: bool
    is_needed: bool
    """False for what a later run may lack: a trainer's prepared loaders, or what an earlier cell happened to leave."""


_NOBODY = Found(None, Kind.FIXED, "", {}, None, is_users=False, is_weight=False, is_needed=False)


class Walk:
    """The objects at one moment, each with the shortest path to it. It keeps them all alive.

    The user's functions lead to the globals that they name, and so do the methods of the user's classes.
    """

    def __init__(self, scope: Scope, with_assigned: bool, with_figures: bool = False) -> None:
        """Without `with_assigned`, a variable is left out if every turn assigns it before reading it."""
        self.scope, self.sorter = scope, Sorter()
        self._launchers = frameworks.launcher_classes()
        self.found: dict[int, Found] = {}
        self.variables: dict[tuple[str, str], Any] = {}
        """By namespace and name."""
        self.assigned = {(scope.namespace_of(name), name) for name in scope.assigned}
        self._pending: collections.deque[Found] = collections.deque()
        self._opaque: collections.deque[Found] = collections.deque()
        """Libraries' functions and machinery. No path leads through one if there is another."""
        self._functions: set[int] = set()
        self._put_off: collections.deque[tuple[str, str]] = collections.deque()
        """The variables that only some sessions may have. No path leads through one if there is another."""
        self._is_of_any_session = True
        self._namespaces: dict[str, Mapping[str, Any]] = {}
        self._admits: Callable[[Any, Kind], bool] | None = None
        self.bystanders: set[int | tuple[str, str]] = set()
        """The ids and variables that `take_in` has added."""
        with collection_paused():
            self._enter_names(GIVEN, scope.given)
            for name in sorted(scope.reads):
                self._enter_names(scope.namespace_of(name), [name])
            self._enter_all_if_reachable(scope.globals, scope.reads)
            self._look_into_all()
            if with_assigned:
                for name in sorted(scope.assigned):
                    self._put_off.append((scope.namespace_of(name), name))
            if with_figures:
                self._put_off += ((FIGURES, name) for name in OpenFigures())
            self._is_of_any_session = False
            self._look_into_all()

    def take_in(self, roots: Iterable[Root], admits: Callable[[Any, Kind], bool]) -> None:
        """Adds what no name of the loop leads to, as far as `admits` agrees. Code leads to nothing here."""
        known, self._admits = {*self.found, *self.variables}, admits
        with collection_paused():
            for value, (holder, step) in roots:
                if isinstance(holder, str):
                    self.variables.setdefault((holder, step[1]), value)
                self._enter(value, (holder, step), None if isinstance(holder, str) else _NOBODY)
                while self._pending:
                    self._look_into(self._pending.popleft())
        self.bystanders.update(*(keys - known for keys in (self.found.keys(), self.variables.keys())))

    def _look_into_all(self) -> None:
        while True:
            if self._pending:
                self._look_into(self._pending.popleft())
            elif self._opaque:
                opaque = self._opaque.popleft()
                for part, path in behind.state_behind(opaque.value, opaque.path, self.sorter):
                    self._enter(part, path, opaque)
            elif self._put_off and not self._is_of_any_session:
                namespace, name = self._put_off.popleft()
                self._enter_names(namespace, [name])
            else:
                return

    def instances(self, module: str, name: str) -> list[Found]:
        return [found for found in self.found.values() if instance_of(found.value, module, name)]

    def _enter_names(self, namespace: str, names: Iterable[str]) -> None:
        if namespace not in self._namespaces:
            variables = self.scope.variables(namespace)
            self._namespaces[namespace] = variables.copy() if namespace == LOCALS else variables
        values = self._namespaces[namespace]
        for name in names:
            if self._is_of_any_session and (namespace, name) in self.assigned and name not in self.scope.reads:
                self._put_off.append((namespace, name))
            elif name in values and (namespace, name) not in self.variables and not name.startswith("__"):
                self.variables[namespace, name] = values[name]
                self._enter(values[name], (namespace, ("item", name)), None)

    def _enter_module(self, name: str) -> None:
        if name != "__main__" and is_users_module(name):
            self._enter_names(name, sorted(vars(sys.modules[name])))

    def _enter_all_if_reachable(self, home: dict[str, Any], names: Iterable[str]) -> None:
        if not _REACH_ANY_GLOBAL.isdisjoint(names):
            keys = ((home["__name__"], name) for name in users_names_in(home))
            self._put_off += (key for key in keys if key not in self.variables)

    def _enter(self, value: Any, path: Path, holder: Found | None) -> None:
        if id(value) in self.found or (kind := self.sorter.kind_of(value)) is Kind.ATOM:
            return
        if self._admits is not None and (kind is Kind.CODE or not self._admits(value, kind)):
            return
        cls, digest = type(value), None
        is_users, is_weight = holder is None or holder.is_users, holder is not None and holder.is_weight
        is_needed = holder is None or (holder.is_needed and not issubclass(type(holder.value), self._launchers))
        if kind is Kind.CODE:
            if issubclass(cls, ModuleType):
                self._enter_module(value.__name__)
            elif cls in (FunctionType, BuiltinFunctionType) and id(value) not in self._functions:
                self._functions.add(id(value))
                self._opaque.append(Found(value, kind, path, {}, None, is_users, False, is_needed))
            return
        if kind in (Kind.BULK, Kind.ITERATOR):
            if (digest := bulk.digest_of(value)) is not None:
                kind, digest = Kind.BULK, digest._replace(is_data=digest.is_data and kind is Kind.BULK)
            elif kind is Kind.ITERATOR:
                digest = bulk.place_of_iterator(value)
            else:
                kind = Kind.FIXED
        elif (digest := bulk.digest_if_long_and_plain(value)) is not None:
            kind = Kind.BULK
        if kind is Kind.HOLDER and not issubclass(cls, (*CONTAINERS, type, FunctionType)):
            is_users = self.sorter.is_users_class(cls) or cls.__module__ in ("builtins", "types", "argparse")
            is_weight |= instance_of(value, "torch.nn", "Module") or instance_of(value, "torch.nn", "Parameter")
        is_needed |= is_weight or instance_of(value, "torch.optim", "Optimizer") or self.sorter.is_users_class(cls)
        is_needed &= self._is_of_any_session
        has_slots = kind in (Kind.HOLDER, Kind.FROZEN)
        found = Found(value, kind, path, slots.of(value) if has_slots else {}, digest, is_users, is_weight, is_needed)
        self.found[id(value)] = found
        if has_slots:
            self._pending.append(found)
        elif kind is Kind.FIXED:
            self._opaque.append(found)

    def _look_into(self, holder: Found) -> None:
        # A set's order differs between processes, so no path can lead through one.
        if issubclass(type(holder.value), set):
            return
        for place, (step, part) in enumerate(holder.slots.items()):
            if part is not None and type(part) not in (bool, int, float, str):
                self._enter(part, (holder.path, slots.in_path(step, place, len(holder.slots))), holder)
        if type(holder.value) is FunctionType and self._admits is None:
            home, names = holder.value.__globals__, names_in(holder.value.__code__)
            module = sys.modules.get(home.get("__name__", ""))
            if home is self.scope.globals or getattr(module, "__dict__", None) is home:
                self.assigned.update((home["__name__"], name) for name in names.stores)
                self._enter_names(home["__name__"], [*names.now, *names.later, *sorted(names.stores)])
                self._enter_all_if_reachable(home, (*names.now, *names.later))
                for name in sorted(names.imports):
                    self._enter_module(name)


class Finder:
    """Follows paths that an earlier run has stored."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._slots = scope, dict[int, tuple[Any, Slots]]()

    def follow(self, path: Path) -> Any:
        """Raises `LookupError`."""
        assert not isinstance(path, str)
        holder, step = path
        if isinstance(holder, str):
            try:
                return self._scope.variables(holder)[step[1]]
            except ImportError:
                raise KeyError(holder) from None
        value = self.follow(holder)
        if id(value) not in self._slots:
            self._slots[id(value)] = value, slots.of(value)
        parts = self._slots[id(value)][1]
        return parts[slots.among(parts, step)]
