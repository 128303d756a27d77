"""Values from the standard library, and two of its neighbours, that cloudpickle gets wrong or refuses."""

from __future__ import annotations

import functools
import gc
import inspect
import operator
import os
import pickle
import sys
import typing
from collections.abc import Mapping
from importlib import import_module
from types import FunctionType, MappingProxyType
from typing import Any

from ..common import notices
from ..common.kinds import CachedFunction
from ..common.private_names import relied_on
from . import rebuild

# Each process has its own of these objects, and a copy would be cut off from the code that uses it.
_SINGLETONS = {
    "os": ("environ",),
    "sys": ("argv", "path", "modules", "stdout", "stderr", "stdin"),
    "random": ("random.__self__",),
    "dataclasses": ("MISSING", "KW_ONLY", "_HAS_DEFAULT_FACTORY"),
    "numpy.random": ("rand.__self__",),
    "matplotlib": ("rcParams",),
    "loguru": ("logger._core",),
}
_VIEWS: dict[type, Any] = {
    MappingProxyType: lambda mapping: MappingProxyType(mapping),
    **{type(getattr({}, name)()): operator.methodcaller(name) for name in ("keys", "values", "items")},
}
_sentinels: dict[str, object] = {}
_sentinel_ways: dict[int, tuple[Any, tuple[str, ...]]] = {}
"""By id, how each sentinel is pickled."""
_displaced: dict[tuple[str, str], Any] = {}
"""By module and name, the functions and classes that a patch has replaced."""
_originals: dict[int, Attribute] = {}
"""By id, the displaced functions and classes that pickle can no longer find under their own names."""
_stand_ins: dict[int, tuple[Any, Any]] = {}


class Attribute:
    """Pickles as a module's attribute."""

    def __init__(self, module: str, name: str) -> None:
        self.place = module, name

    def __reduce__(self) -> Any:
        return _attribute, self.place


class Original(Attribute):
    """Pickles as what a module's attribute was before any patch."""

    def __reduce__(self) -> Any:
        return _original, self.place


def note_displaced(module: str, name: str, value: Any) -> None:
    function = value.__func__ if type(value) is staticmethod else value
    is_code = inspect.isroutine(function) or inspect.isclass(function) or type(function) is property
    if is_code and type(function) is not classmethod and getattr(function, "__module__", None) != "__main__":
        _originals.pop(id(_displaced.get((module, name))), None)
        _displaced[module, name] = function
        try:
            pickle.dumps(function)
        except Exception:
            # The name now leads to the patch, so pickle refuses the original, with an error of any type.
            _originals[id(function)] = Original(module, name)


def _original(module: str, name: str) -> Any:
    # The import may be what brings the patch, so the table is asked after it.
    import_module(module)
    return _displaced.get((module, name)) or _attribute(module, name)


def singletons() -> dict[int, Any]:
    """By id, the objects that go as the receiver's own, each with what pickles as that."""
    return _originals | {address: stand_in for address, (_, stand_in) in _stand_ins.items()} | of_each_process()


def use_stand_ins(stand_ins: Mapping[int, tuple[Any, Any]]) -> None:
    """For one cell's edits to modules. By id: an object, and what pickles in its place."""
    _stand_ins.update(stand_ins)


def forget_stand_ins() -> None:
    _stand_ins.clear()


def of_each_process() -> dict[int, Attribute]:
    found = {}
    for module in _SINGLETONS.keys() & sys.modules.keys():
        for name in _SINGLETONS[module]:
            with relied_on(module, "a copy is sent in its place"):
                found[id(_attribute(module, name))] = Attribute(module, name)
    # A process may have no standard input.
    found.pop(id(None), None)
    return found


def reduce(value: Any) -> Any:
    kind = type(value)
    if kind is object:
        return _sentinel_ways.get(id(value)) or _sentinel_ways.setdefault(id(value), _name_sentinel(value))
    if kind is CachedFunction and value.__module__ == "__main__":
        if value.cache_info().currsize:
            notices.say(f"`{value.__name__}` arrives with an empty cache, and computes its results again")
        return _cached, (value.__wrapped__, value.cache_parameters())
    if kind in _VIEWS:
        # cloudpickle would send a view of a copy.
        return _VIEWS[kind], tuple(gc.get_referents(value))
    if kind.__module__ == "argparse" and hasattr(value, "option_strings"):
        return rebuild.blank, (kind,), vars(value), None, None, _restore_action
    if kind is functools.cached_property:
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if (
        kind is FunctionType
        and value.__module__ == "__main__"
        and value.__code__.co_qualname.startswith("singledispatch.")
    ):
        return functools.singledispatch, (value.__wrapped__,), dict(value.registry), None, None, _register
    if kind is getattr(typing, "TypeAliasType", None) and value.__module__ == "__main__":
        return _alias, (value.__name__, value.__value__, value.__type_params__)
    return NotImplemented


def _name_sentinel(sentinel: object) -> tuple[Any, tuple[str, ...]]:
    """How to pickle a bare `object()`, which has only its identity: as a module's attribute, or else by a token."""
    token = os.urandom(16).hex()
    _sentinels[token] = sentinel
    for name, module in list(sys.modules.items()):
        members = getattr(module, "__dict__", {}) if name not in ("__main__", "__mp_main__", "builtins") else {}
        for attribute, member in list(members.items()):
            if member is sentinel:
                return _attribute, (name, attribute)
    return _sentinel, (token,)


def _sentinel(token: str) -> object:
    sentinel = _sentinels.setdefault(token, object())
    _sentinel_ways[id(sentinel)] = _sentinel, (token,)
    return sentinel


def _attribute(module: str, name: str) -> Any:
    return operator.attrgetter(name)(sys.modules.get(module) or import_module(module))


def _restore_action(action: Any, attributes: dict[str, Any]) -> None:
    """Puts this process's `argparse.SUPPRESS` in place of its copies, since argparse compares that text by identity."""
    suppress = import_module("argparse").SUPPRESS
    vars(action).update(
        (name, suppress if type(value) is str and value == suppress else value) for name, value in attributes.items()
    )


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, function in registry.items():
        dispatcher.register(kind, function)


def _alias(name: str, value: Any, parameters: tuple[Any, ...]) -> Any:
    return vars(typing)["TypeAliasType"](name, value, type_params=parameters)
