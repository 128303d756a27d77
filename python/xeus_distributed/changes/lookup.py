"""Finds the objects that a chain of names stands for, and the way to each from a module."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .edits import Mark, Path, Step, attributes_of, place_of

Chain = tuple[str, ...]
"""A name and the attributes after it. It may also start at the receiver of a method, or at an import and its module."""
IMPORTED, RECEIVER = "<imported>", "<receiver>"
EACH = "<each>"
"""In a chain, the item of a loop."""


class Resolved(NamedTuple):
    """The object that a name in code stands for, and the way to it from a module."""

    value: Any
    module: str = ""
    """The module where `path` starts. Empty for an object that lives in no module, as the notebook's own data."""
    path: Path = ()
    receiver: Resolved | None = None
    """The object or class that the value is called on, if the value is a method."""

    @property
    def place(self) -> str:
        return place_of(self.module, self.path)


class CodeScope(NamedTuple):
    """Where a piece of code looks its names up: its globals, its closure, and a method's `self`."""

    variables: Mapping[str, Any]
    closure: Mapping[str, Any] = {}
    receiver: Resolved | None = None

    @classmethod
    def of(cls, function: FunctionType, receiver: Resolved | None) -> CodeScope:
        closure = {}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                closure[name] = cell.cell_contents
        return cls(function.__globals__, closure, receiver)

    @property
    def module(self) -> str:
        return str(self.variables.get("__name__", ""))


def resolve(chain: Chain, scope: CodeScope, may_run_code: bool) -> list[Resolved]:
    """The object behind each name of the chain, as far as they can be found without an import."""
    found, names = [_first(chain, scope)], chain[1:]
    if chain[0] == IMPORTED:
        found, names = [found[0]] * 2, chain[2:]
    for name in names:
        if found[-1].value is Mark.ABSENT:
            break
        found.append(_first_item(found[-1]) if name == EACH else _attribute(found[-1], name, may_run_code))
    return [link for link in found if link.value is not Mark.ABSENT]


def _first(chain: Chain, scope: CodeScope) -> Resolved:
    name = chain[0]
    if name == IMPORTED:
        module = chain[1]
        with contextlib.suppress(ImportError):
            module = importlib.util.resolve_name(module, scope.variables.get("__package__"))
        return _at_home(Resolved(sys.modules.get(module, Mark.ABSENT)))
    if name == RECEIVER:
        return scope.receiver or Resolved(Mark.ABSENT)
    if name in scope.closure or scope.module == "__main__":
        return _at_home(Resolved(scope.closure.get(name, scope.variables.get(name, Mark.ABSENT))))
    return _at_home(Resolved(scope.variables.get(name, Mark.ABSENT), scope.module, (Step("attribute", name),)))


def _first_item(items: Resolved) -> Resolved:
    """The first item of a list or tuple, which stands for all that a loop goes through."""
    if type(items.value) not in (list, tuple) or not items.value:
        return Resolved(Mark.ABSENT)
    return _at_home(Resolved(items.value[0], items.module, (*items.path, Step("item", 0))))


def _attribute(owner: Resolved, name: str, may_run_code: bool) -> Resolved:
    is_module, is_class = (issubclass(type(owner.value), kind) for kind in (ModuleType, type))
    own = attributes_of(owner.value) or {}
    value = dict.get(own, name, Mark.ABSENT)
    step, receiver = Step("property" if value is Mark.ABSENT else "attribute", name), None
    if value is Mark.ABSENT and is_module:
        value = sys.modules.get(f"{owner.module}.{name}", Mark.ABSENT)
    elif value is Mark.ABSENT:
        value = inspect.getattr_static(owner.value, name, Mark.ABSENT)
        receiver = None if is_class and hasattr(owner.value, "__mro__") and _inherits(owner.value, name) else owner
    if type(value) in (classmethod, staticmethod):
        value, step, receiver = value.__func__, Step("property", name), owner if type(value) is classmethod else None
    elif value is Mark.ABSENT or (inspect.isdatadescriptor(value) and not is_class):
        value = Mark.ABSENT
        if may_run_code and owner.module:
            # A property or a `__getattr__` can raise anything. The attribute then counts as absent.
            with contextlib.suppress(Exception):
                value = getattr(owner.value, name)
    return _at_home(Resolved(value, owner.module, (*owner.path, step), receiver))


def _inherits(cls: type, name: str) -> bool:
    """Whether the class or a base has the attribute. Otherwise it is the metaclass's, as `register` is."""
    return any(name in vars(base) for base in cls.__mro__)


def _at_home(found: Resolved) -> Resolved:
    """Gives a module, class or function the place where it was defined, whichever name the code has for it."""
    value, kind = found.value, type(found.value)
    if kind is MethodType:
        return found._replace(value=value.__func__, receiver=_at_home(Resolved(value.__self__)))
    if issubclass(kind, ModuleType):
        name = (attributes_of(value) or {}).get("__name__")
        return Resolved(value, name) if name != "__main__" and sys.modules.get(name) is value else found  # type: ignore[arg-type]
    if issubclass(kind, type) or (not found.module and issubclass(kind, FunctionType | type(len))):
        module, name = getattr(value, "__module__", None), value.__name__
        if module != "__main__" and (attributes_of(sys.modules.get(module or "")) or {}).get(name) is value:
            return Resolved(value, module or "", (Step("attribute", name),))
    return found
