"""Finds out whether a module's new value can go to the ranks, by pickling it."""

from __future__ import annotations

import contextlib
import contextvars
import pickle
import sys
import threading
import weakref
from importlib import import_module
from typing import Any, NamedTuple

from .. import _core
from ..common import notices
from ..common.import_entries import package_of
from ..common.kinds import has_only_attributes, is_lock
from ..transfer.pickler import Discard, Pickler
from .edits import Path, Step, attributes_of, follow
from .ownership import home_of, is_of_the_kernel, is_users_code

_PICKLERS = {"xeus_distributed", "cloudpickle"}


class ModulesOwn(NamedTuple):
    """Pickles as the object that the receiver's module has at the same place."""

    place: tuple[str, Path]

    def __reduce__(self) -> Any:
        return _object_at, self.place


class Remade(NamedTuple):
    """Pickles as a new lock, weak reference or the like. A library's object may hold one, and pickle refuses them."""

    reduced: tuple[Any, ...]
    place: tuple[str] = ("builtins",)

    def __reduce__(self) -> Any:
        return self.reduced


StandsFor = dict[int, tuple[Any, ModulesOwn | Remade]]
"""By id, the objects that do not go as copies, each with what goes in its place."""


def _object_at(module: str, path: Path) -> Any:
    return follow(import_module(module), path)


def _remade(value: Any) -> Remade | None:
    kind = type(value)
    if is_lock(value):
        return Remade((_new_lock, (kind is type(threading.RLock()),)))
    if kind is contextvars.ContextVar:
        default = contextvars.Context().run(_value_or_nothing, value)
        return Remade((_new_context_variable, (value.name, default, _value_or_nothing(value))))
    if issubclass(kind, threading.local):
        # Pickling one of its values may add an attribute to it, as saving a Keras model does.
        return Remade((_new_local, (kind,), dict(attributes_of(value) or {}), None, None, _fill_in))
    if kind is weakref.ref and value() is not None and value.__callback__ is None:
        return Remade((weakref.ref, (value(),)))
    if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
        return Remade((kind, (), list(value.items()), None, None, kind.update))
    return None


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


def _value_or_nothing(variable: contextvars.ContextVar[Any]) -> list[Any]:
    with contextlib.suppress(LookupError):
        return [variable.get()]
    return []


def _new_context_variable(name: str, default: list[Any], value: list[Any]) -> contextvars.ContextVar[Any]:
    variable = contextvars.ContextVar(name, default=default[0]) if default else contextvars.ContextVar(name)
    if value:
        variable.set(value[0])
    return variable


def _new_local(kind: type[threading.local]) -> threading.local:
    return threading.local.__new__(kind)


def _fill_in(local: threading.local, attributes: dict[str, Any]) -> None:
    vars(local).update(attributes)


class TrialPickler(Pickler):
    """Tries to pickle the new values of one module, without keeping the bytes.

    `stands_for` collects the parts that are not copied: a module's own objects, and locks and the like.
    """

    def __init__(self, watch: _core.ModuleWatch, changed: set[tuple[str, Path]]) -> None:
        """At the `changed` places and below, a rank has nothing or something else."""
        super().__init__(Discard(), lambda buffer: False)
        self._watch, self._changed = watch, changed
        self.stands_for: StandsFor = {}

    def succeeds(self, value: Any) -> bool:
        """Whether the value can be pickled. Pickling runs its class's code, so any error means no."""
        earlier = dict(self.stands_for)
        try:
            with notices.discarded():
                self.dump(value)
        except Exception:
            self.stands_for = earlier
            return False
        finally:
            self.clear_memo()
        return True

    def own_place_of(self, value: Any) -> ModulesOwn | None:
        """The place of an object that a module has had since its import, from which a copy would be cut off."""
        is_code = callable(value) and not has_only_attributes(type(value))
        if is_code or (place := self._watch.place_of_address(id(value))) is None:
            return None
        module, path = place[0], tuple(map(Step._make, place[1]))
        if any((module, path[:end]) in self._changed for end in range(1, len(path) + 1)):
            return None
        if not path or any(
            step.kind not in ("attribute", "item", "slot") or type(step.key) is not str for step in path
        ):
            return None
        with contextlib.suppress(LookupError):
            return ModulesOwn((module, path)) if follow(sys.modules[module], path) is value else None
        return None

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._singletons:
            return super().reducer_override(value)
        if stand_in := self.own_place_of(value) or _remade(value):
            self.stands_for[id(value)] = value, stand_in
            return stand_in.__reduce__()
        home = home_of(value)
        if issubclass(kind, threading.Thread) or (is_of_the_kernel(home) and package_of(home) not in _PICKLERS):
            raise pickle.PicklingError(f"a {kind.__name__} belongs to the kernel's process")
        # A copy's destructor would close or delete what this process's object stands for.
        if _has_destructor(kind) and not is_users_code(kind):
            raise pickle.PicklingError(f"a {kind.__name__} has a destructor")
        return super().reducer_override(value)


def _has_destructor(kind: type) -> bool:
    has_own_pickling = any("__getstate__" in vars(base) or "__reduce__" in vars(base) for base in kind.__mro__[:-1])
    return any("__del__" in vars(base) for base in kind.__mro__) and not has_own_pickling
