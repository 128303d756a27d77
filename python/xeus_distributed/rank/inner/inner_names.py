"""The names of cells with `into=`. Such a cell sees the job's names, and the job's code sees none of the cell's."""

from __future__ import annotations

import builtins
import contextlib
import inspect
import itertools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from types import CodeType, ModuleType
from typing import Any

from ...common import notices
from ...common.frame_locals import FrameLocals
from ...common.installed import PACKAGE_FOLDER, is_installed_file, users_files
from ...transfer.names import names_in
from .. import link
from ..rewrite import OWN
from . import steps

Place = dict[str, Any] | FrameLocals
_ABSENT = object()
_module_numbers = itertools.count(1)


class InnerNames:
    """What lasts from one cell with `into=` to the next."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.kept: dict[str, Any] = {}
        """What earlier cells made or were sent, under names that the job does not have."""
        self.scopes: weakref.WeakValueDictionary[int, Scope] = weakref.WeakValueDictionary()
        self.running: Scope | None = None
        self.at_each_step: list[Callable[[], None]] = []
        self._of_libraries: list[FrameLocals] = []

    @contextlib.contextmanager
    def for_cell(self, code: CodeType, changes: list[str]) -> Iterator[Scope]:
        """Gives the cell's scope. Afterwards `changes` has the job's names that the cell changed."""
        self.values["__getattr__"] = self._attribute_of_main
        functions, modules, self._of_libraries = _callers()
        scope = self.running = Scope(self, [*functions, self.values, *modules])
        self.scopes[id(scope)] = scope
        scope.note_code(code)
        # The job's own functions assign its globals directly, also when the cell calls them.
        before = [(place, dict(place)) for place in (self.values, *modules)]
        try:
            yield scope
        finally:
            changed = scope.close()
            self.running, self._of_libraries = None, []
            for place, old in before:
                names = (name for name in {**old, **place} if _is_variable(name))
                changed += (
                    describe(name, place) for name in names if old.get(name, _ABSENT) is not place.get(name, _ABSENT)
                )
            if changed := list(dict.fromkeys(changed)):
                link.notice(f"this cell changed the job's {', '.join(changed)}")
                changes += changed

    def _attribute_of_main(self, name: str) -> Any:
        """Ordinary pickle, and so `torch.save`, looks for a cell's classes and functions in `__main__`."""
        own = self.kept if self.running is None else self.kept | self.running.own
        if name not in own:
            raise AttributeError(f"module '__main__' has no attribute '{name}'")
        return own[name]

    def roots(self) -> dict[str, Any]:
        """The values of the job's variables, each under the words that name it in a message."""
        places = [*(() if self.running is None else self.running.places), *self._of_libraries]
        places += [vars(sys.modules[name]) for name in users_files()]
        found: dict[str, Any] = {}
        for place in places:
            for name, value in place.copy().items():
                if _is_variable(name):
                    found.setdefault(describe(name, place), value)
        return found


class Scope(dict[str, Any]):
    """The globals of one cell, and of the functions that it defines or is sent, which may outlive it.

    Python stores a function's `global` names straight into the dictionary underneath. They are passed on from there
    before the next name is looked up, and at each step. torch.compile's guards read that dictionary directly too, so
    it also has a copy of each name that the job has used through such a function.
    """

    # A dictionary's own methods would not go through this class's overrides.
    get: Any = Mapping.get
    keys: Any = Mapping.keys
    setdefault: Any = MutableMapping.setdefault

    def __init__(self, names: InnerNames, places: list[Place]) -> None:
        super().__init__(__name__="__main__", __builtins__=_Builtins(self))
        self._names = names
        self.places = places
        """Where the job keeps names, the innermost function first."""
        self.own: dict[str, Any] = {}
        self.on_first_use: dict[str, Callable[[], None]] = {}
        self._read_later: set[str] = set()
        self._assigns_globals = False
        self._copies: dict[str, Any] = {}
        self._changed: list[str] = []

    @property
    def _running(self) -> Scope:
        """The running cell's scope, or else `self`. An earlier cell's functions see the running cell's names first."""
        return self if self._names.running is None else self._names.running

    def note_code(self, code: CodeType, is_function: bool = False) -> None:
        found = names_in(code)
        self._read_later.update(found.later, found.now if is_function else (), found.stores, found.mentioned)
        self._assigns_globals |= bool(found.stores)

    def place_of(self, name: str) -> Place | None:
        return next((place for place in self.places if name in place), None)

    def __getitem__(self, name: str) -> Any:
        if name == OWN:
            return self._run_among_own
        name = name.removeprefix(OWN)
        if not _is_variable(name):
            return super().__getitem__(name) if super().__contains__(name) else self._names.values[name]
        running = self._running
        self._pass_on_globals()
        running._pass_on_globals()
        place = self._holder_of(name)
        if place is None:
            raise KeyError(name)
        if self._names.running is None:
            self._follow_steps()
            super().__setitem__(name, place[name])
            self._copies[name] = super().__getitem__(name)
        elif place is running.own and name in running.on_first_use:
            running.on_first_use[name]()
            del running.on_first_use[name]
        elif place is not running.own and _is_used_up_by_reading(place[name]) and running.place_of(name) is place:
            notices.say(f"`{name}` is an iterator of the job, which will miss whatever this cell takes from it")
        return place[name]

    def _holder_of(self, name: str) -> Place | None:
        places: list[Place] = [self._running.own, self.own, *self._running.places, self._names.kept]
        return next((place for place in places if name in place), None)

    def __setitem__(self, name: str, value: Any) -> None:
        running = self._running
        running.on_first_use.pop(name.removeprefix(OWN), None)
        if name.startswith(OWN):
            running.own[name.removeprefix(OWN)] = value
            return
        if not _is_variable(name):
            super().__setitem__(name, value)
            return
        for scope in self._names.scopes.values():
            scope.own.pop(name, None)
        if not running.assign_in_job(name, value):
            self._names.kept[name] = value

    def assign_in_job(self, name: str, value: Any) -> bool:
        """Assigns the job's variable of that name. Returns False if the job has none."""
        places = [place for place in self.places if name in place]
        old = places[0][name] if places else None
        for place in places:
            if place[name] is not old:
                break
            place[name] = value
            if value is not old:
                self._changed.append(describe(name, place))
            # A parameter would get the caller's old value again at the next call.
            if not (isinstance(place, FrameLocals) and name in place.parameters):
                break
        return bool(places)

    def __delitem__(self, name: str) -> None:
        name = name.removeprefix(OWN)
        if not _is_variable(name):
            super().__delitem__(name)
            return
        self._pass_on_globals()
        if (place := self._holder_of(name)) is None:
            raise KeyError(name)
        del place[name]
        self._names.kept.pop(name, None)

    def update(self, other: Any = (), /, **more: Any) -> None:
        # `%timeit` updates its globals with its locals, and both are this scope.
        now = self.copy()
        for name, value in dict(() if other is self else other, **more).items():
            if now.get(name, _ABSENT) is not value:
                self[name] = value

    def pop(self, name: str, *default: Any) -> Any:
        if default and name not in self:
            return default[0]
        value = self[name]
        del self[name]
        return value

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or (isinstance(name, str) and self._holder_of(name) is not None)

    def __iter__(self) -> Iterator[str]:
        self._pass_on_globals()
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def copy(self) -> dict[str, Any]:
        places: list[Place] = [self._names.kept, *reversed(self._running.places), self.own, self._running.own]
        special = {name: value for name, value in super().items() if not _is_variable(name)}
        return {name: value for place in places for name, value in place.copy().items()} | special

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def use_what_functions_read(self) -> None:
        """Runs the first-use checks of the names that the cell's functions read.

        A function may first be called by a later cell or by the job, where nothing checks what it was sent.
        """
        for name in self._read_later & self.on_first_use.keys():
            self.on_first_use.pop(name)()

    def for_results(self, wanted: list[str]) -> dict[str, Any]:
        """The job's functions come back with the globals that they read, which no name of the cell's replaces."""
        return self.copy() | self._names.values | {name: self[name] for name in wanted if name in self}

    def close(self) -> list[str]:
        """Returns what the cell assigned in the job. Only what the cell's functions may need is kept."""
        self._pass_on_globals()
        for name, value in self.own.items():
            if self.place_of(name) is None and name not in self.on_first_use:
                self._names.kept[name] = value
        self.own = {name: value for name, value in self.own.items() if name in self._read_later}
        self.places = [
            place for place in self.places if type(place) is dict or any(name in place for name in self._read_later)
        ]
        self.on_first_use = {}
        if self._assigns_globals:
            self._follow_steps()
        if self._read_later:
            super().__setitem__("__name__", _module_for(self))
        return self._changed

    def _pass_on_globals(self) -> None:
        for name in list(filter(_is_variable, super().__iter__())):
            if super().__getitem__(name) is not self._copies.get(name, _ABSENT):
                self._copies.pop(name, None)
                self[name] = super().pop(name)

    def _follow_steps(self) -> None:
        if self._at_step not in self._names.at_each_step:
            self._names.at_each_step.append(self._at_step)

    def _at_step(self) -> None:
        self._pass_on_globals()
        self._changed.clear()
        for name in list(self._copies):
            self.get(name)

    def _run_among_own(self, text: str) -> None:
        exec(text, {}, self.own)


class _Builtins(dict[str, Any]):
    """Builtins that look in the scope first. A class body skips its globals' `__getitem__`, but not its builtins'."""

    def __init__(self, scope: Scope) -> None:
        super().__init__(vars(builtins))
        self._scope = scope

    def __getitem__(self, name: str) -> Any:
        return self._scope[name] if name in self._scope else vars(builtins)[name]


def _module_for(scope: Scope) -> str:
    """Names a new module for the scope, since torch.compile looks for a function's globals in its `__name__` module."""
    module, reference = ModuleType(f"into_cell_{next(_module_numbers)}"), weakref.ref(scope)

    def attribute(name: str) -> Any:
        if (alive := reference()) is None or not _is_variable(name) or name not in alive:
            raise AttributeError(name)
        return alive[name]

    vars(module)["__getattr__"] = attribute
    sys.modules[module.__name__] = module
    return module.__name__


def _callers() -> tuple[list[FrameLocals], list[dict[str, Any]], list[FrameLocals]]:
    """The user's running functions, the globals of their files, and the running functions of libraries."""
    functions: list[FrameLocals] = []
    of_libraries: list[FrameLocals] = []
    modules = {}
    stack = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    for frame in itertools.dropwhile(lambda frame: frame.f_globals is not vars(steps), stack):
        file = frame.f_code.co_filename
        if file.startswith((PACKAGE_FOLDER, "<frozen")):
            continue
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            if is_installed_file(file):
                of_libraries.append(FrameLocals(frame))
            else:
                functions.append(FrameLocals(frame))
        if not is_installed_file(file) and frame.f_globals.get("__file__") == file:
            modules[file] = frame.f_globals
    return functions, list(modules.values()), of_libraries


def _is_variable(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not name.startswith("__")


def _is_used_up_by_reading(value: Any) -> bool:
    return hasattr(type(value), "__next__") and not hasattr(type(value), "write")


def describe(name: str, place: Place) -> str:
    if isinstance(place, FrameLocals):
        return f"`{name}` in `{place.function}`"
    return f"`{name}`" if place["__name__"] == "__main__" else f"`{place['__name__']}.{name}`"
