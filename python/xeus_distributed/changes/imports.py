"""What each of the notebook's imports depended on and changed, measured once as it ran."""

from __future__ import annotations

import ast
import base64
import collections
import contextlib
import functools
import importlib.machinery
import os
import pickle
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from ..common.cell_format import ImportConditions
from ..common.import_entries import package_of
from ..common.installed import is_users_module
from ..common.private_names import relied_on
from ..state import generators
from .bytecode import top_level_names
from .edits import Edit, Step, attributes_of, read
from .habits import readers_of
from .ledger import Event, Ledger
from .ownership import home_of, is_of_one_process, is_set_up_apart
from .plain_cells import PlainCells
from .watching import is_generator

if TYPE_CHECKING:
    from .evidence import Evidence

_SETTINGS = (bool, int, float, str, type(None))
_FIRST_ARGUMENTS = list(sys.argv)
_STANDARD = sys.stdlib_module_names
_MODULES_OF_A_LIBRARY = 30
_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)


class Effect(NamedTuple):
    """A place in a module that an import has changed."""

    module: str
    serial: int
    step: Step
    is_public: bool


@dataclass
class ImportRecord:
    """One outermost import, with all that it loaded."""

    name: str
    edits_before: Mapping[str, Edit] = field(default_factory=dict)
    settings_before: Mapping[tuple[str, str], Any] = field(default_factory=dict)
    """By module and name, the globals that the notebook had given another number or text."""
    arguments: list[str] | None = None
    """`sys.argv`, if the notebook had changed it."""
    directory: str = ""
    loaded: list[str] = field(default_factory=list)
    users_modules: dict[str, list[str]] = field(default_factory=dict)
    """By package, those of the loaded modules that are the user's."""
    effects: dict[str, list[Effect]] = field(default_factory=dict)
    """By the module that they are in."""
    variables_read: dict[str, dict[str, str | None]] = field(default_factory=dict)
    """By module, the environment variables that it read, with their values."""
    drawn_from: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By module that drew from seeded generators, their states before it."""

    def conditions(self, set_by_imports: Mapping[str, str | None]) -> Iterator[ImportConditions]:
        """What was different for each module from what a rank has now."""
        moved_from = self.directory if self.directory != _directory() else ""
        own = self._own_modules() if moved_from or self.arguments else set()
        for module in {*self.variables_read, *self.drawn_from, *self._settings_read, *own}:
            variables = {
                name: (then, now)
                for name, then in self.variables_read.get(module, {}).items()
                if (now := os.environ.get(name)) not in (then, set_by_imports.get(name, then))
            }
            states, settings = self.drawn_from.get(module, {}), self._settings_read.get(module, [])
            if variables or states or settings or module in own:
                yield {
                    "module": module,
                    "variables": variables,
                    "generators": base64.b64encode(pickle.dumps(states)).decode() if states else "",
                    "settings": settings,
                    "arguments": self.arguments if module in own else None,
                    "directory": moved_from if module in own else "",
                }

    @functools.cached_property
    def may_depend_on_edits(self) -> bool:
        """Whether the user's modules in this import may have used an earlier edit that no condition carries."""
        needed = {package_of(edit.root) for edit in self.edits_before.values() if not _can_come_later(edit)}
        if not needed or not needed.isdisjoint(self.users_modules):
            return bool(needed)
        imports_one = re.compile(rf"\b(from|import)\b.*\b({'|'.join(map(re.escape, needed))})\b".encode())
        with contextlib.suppress(OSError, KeyError):
            files = (vars(sys.modules[name])["__file__"] for names in self.users_modules.values() for name in names)
            return any(imports_one.search(Path(file).read_bytes()) for file in files)
        return True

    def _own_modules(self) -> set[str]:
        """The user's modules, without those of a library in one of their folders."""
        return {name for names in self.users_modules.values() if len(names) < _MODULES_OF_A_LIBRARY for name in names}

    @functools.cached_property
    def _settings_read(self) -> dict[str, list[tuple[str, str, Any]]]:
        """By library's module, the earlier settings that its top level names, itself or through their getters."""
        if not self.settings_before:
            return {}
        words = {place: {place[1], *readers_of(*place)} for place in self.settings_before}
        found = {}
        for module in set(self.loaded) - self._own_modules():
            named = top_level_names(sys.modules.get(module), set().union(*words.values()))
            if used := [(*place, value) for place, value in self.settings_before.items() if words[place] & named]:
                found[module] = used
        return found


class Recorder:
    """Follows one outermost import from module to module."""

    def __init__(self, name: str, edits_before: Mapping[str, Edit]) -> None:
        self.record = ImportRecord(name, edits_before, directory=_directory())
        if sys.argv != _FIRST_ARGUMENTS:
            self.record.arguments = list(map(str, sys.argv))
        self._stack: list[str] = []
        self._variables = _variables()
        self._read: set[tuple[str, Any]] = set()
        # The list is made once, since a library that this import loads is only half there until the end.
        self._seeded = generators.seeded_modules()
        self._states: list[dict[str, Any]] = []
        self._starts: list[int] = []
        self._spans: dict[str, tuple[int, int]] = {}
        self._encode: Any = None
        # Each use of `os.environ` encodes its key first, so a missing variable's error has no frame of ours.
        with relied_on("Python", "a rank imports packages under the notebook's present environment variables"):
            self._encode, os.environ.encodekey = os.environ.encodekey, self._note_variable

    def _note_variable(self, name: Any) -> Any:
        encoded = self._encode(name)
        self._read.update((module, name) for module in self._stack[-1:])
        return encoded

    def begin_module(self, name: str) -> None:
        self._stack.append(name)
        if self._seeded:
            self._starts.append(len(self._states))
            self._states.append(generators.states_of(self._seeded))

    def end_module(self, name: str, is_users: bool) -> None:
        self._stack.pop()
        if name in sys.modules:
            self.record.loaded.append(name)
            if is_users:
                self.record.users_modules.setdefault(package_of(name), []).append(name)
        if self._seeded:
            self._spans[name] = self._starts.pop(), len(self._states)

    def end(self) -> dict[str, str | None]:
        """Returns the environment variables that the import has set."""
        if self._encode is not None:
            os.environ.encodekey = self._encode
        now = _variables()
        changed = {os.fsdecode(name) for name, _ in self._variables.items() ^ now.items()}
        for module, name in self._read:
            if name not in changed:
                self.record.variables_read.setdefault(module, {})[name] = os.environ.get(name)
        if self._states and generators.have_left(self._states[0]):
            self._note_draws([*self._states, generators.states_of(self._seeded)])
        return {name: os.environ.get(name) for name in changed}

    def _note_draws(self, states: list[dict[str, Any]]) -> None:
        for module, (start, end) in self._spans.items():
            before = states[start]
            moved = (name for name in before if pickle.dumps(before[name]) != pickle.dumps(states[end].get(name)))
            if found := {name: before[name] for name in moved}:
                self.record.drawn_from[module] = found


class Imports:
    """The notebook's imports so far, and what a rank has to repeat of them."""

    def __init__(self, ledger: Ledger, cells: PlainCells) -> None:
        self._ledger, self._cells = ledger, cells
        self._records: dict[str, ImportRecord] = {}
        self._set_by_imports: dict[str, str | None] = {}
        self._modules = collections.defaultdict[str, set[str]](set)
        self._compiled = set(sys.stdlib_module_names)
        self._early = list(sys.modules) if cells.early else []
        self._importers: dict[str, list[str]] = {}
        """By package, the packages whose `__init__` was running as it was imported."""
        self._conditions: tuple[object, list[ImportConditions]] = None, []
        self._compared: set[str] = set()
        self._settings: Mapping[tuple[str, str], Any] = {}

    def add(self, recorder: Recorder, events: list[Event]) -> None:
        record, self._conditions = recorder.record, (None, [])
        # A module that has just been loaded again has lost its settings.
        if any(module in record.loaded for module, _ in self._settings):
            self._settings = {place: value for place, value in self._settings.items() if place[0] not in record.loaded}
        record.settings_before = self._settings
        self._set_by_imports |= recorder.end()
        self._ledger.note_import(events)
        for serial, kind, key, _ in events if record.name in self._records or record.name in self._early else ():
            # A reload assigns a module's names anew, whatever the notebook had made of them.
            if (holder := self._ledger.holder_of(serial)) is not None and holder.root == record.name:
                self._ledger.remove(serial, Step(kind, key))
        if record.name in sys.modules and not is_of_one_process(record.name):
            for effect in _effects_among(events, record, self._ledger):
                record.effects.setdefault(effect.module, []).append(effect)
            self._records[record.name] = record

    def note_settings(self, events: list[Event]) -> None:
        """Keeps the numbers and texts that modules' globals have been given, for the imports that follow."""
        for serial, kind, name, before in events:
            if kind == "attribute" and type(before) in _SETTINGS and (holder := self._ledger.holder_of(serial)):
                package, now = package_of(holder.root), read(holder.owner, Step(kind, name))
                # A large library's private globals are mostly its counters.
                is_private = name.startswith("_") and len(self._modules[package]) >= _MODULES_OF_A_LIBRARY
                if not (holder.path or is_private or package in _STANDARD) and type(now) in _SETTINGS:
                    self._settings = {**self._settings, (holder.root, name): now}

    def note_modules(self, modules: Mapping[str, Any]) -> None:
        for name, module in modules.items():
            self._modules[package := package_of(name)].add(name)
            if str((attributes_of(module) or {}).get("__file__")).endswith(_EXTENSIONS):
                self._compiled.add(package)

    def note_importers(self, package: str, importers: list[str]) -> None:
        self._importers[package] = importers

    def is_part_of_compiled_library(self, package: str) -> bool:
        """Whether only a compiled library's own import has asked for the package, as for a device's back end."""
        if not any(map(self.is_compiled_library, self._importers.get(package, ()))):
            return False
        return not any(package_of(name) == package for cell in self._cells.all for name in cell.imports)

    def is_compiled_library(self, package: str) -> bool:
        return package in self._compiled and self.is_library(package)

    def _current(self) -> list[ImportRecord]:
        return [record for record in self._records.values() if record.name in sys.modules]

    def is_library(self, package: str) -> bool:
        """Whether the package is installed, or has as many modules as a library that was copied into a folder."""
        return len(self._modules[package]) >= _MODULES_OF_A_LIBRARY or not is_users_module(
            self._first_module_of(package)
        )

    def is_copied_library(self, package: str) -> bool:
        """Whether a package in one of the user's folders can be imported ahead of a cell, as an installed one is."""
        if len(self._modules[package]) < _MODULES_OF_A_LIBRARY or not is_users_module(self._first_module_of(package)):
            return False
        records = (record for record in self._current() if package in record.users_modules)
        return not any(record.may_depend_on_edits for record in records)

    def _first_module_of(self, package: str) -> str:
        """A folder without `__init__.py` has no file that would tell whose it is."""
        if getattr(sys.modules.get(package), "__dict__", {}).get("__file__") or package not in sys.modules:
            return package
        return max(self._modules[package], key=len, default=package)

    def edits_before(self, packages: Set[str]) -> list[tuple[list[str], Mapping[str, Edit]]]:
        """The user's modules in these packages, with the edits that were in effect as the notebook imported them."""
        return [
            ([name for package in own for name in record.users_modules[package]], record.edits_before)
            for record in self._current()
            if (own := packages & record.users_modules.keys())
        ]

    def conditions(self) -> list[ImportConditions]:
        if self._conditions[0] != (state := (_variables(), _directory(), len(sys.modules))):
            found = (one for record in self._current() for one in record.conditions(self._set_by_imports))
            self._conditions = state, sorted(found, key=lambda conditions: conditions["module"])
        return self._conditions[1]

    def overridden_variables(self) -> list[str]:
        """The environment variables that an import has set, and that the notebook has changed since."""
        return [name for name, value in list(self._set_by_imports.items()) if os.environ.get(name) != value]

    def plugins(self, used: Set[str], attributes: Set[str]) -> dict[str, list[str]]:
        """The imports that have changed other modules, each with those modules.

        Nearly every import leaves something in the standard library, so that counts only where the cell itself uses it.
        """

        def counts(effect: Effect, is_users: bool) -> bool:
            if self._ledger.has(effect.serial, effect.step):
                return False
            is_named = effect.step.kind != "attribute" or effect.step.key in attributes
            is_noticed = (effect.is_public and is_named) or (is_users and effect.step.kind != "item")
            return is_noticed or package_of(effect.module) not in _STANDARD

        found = dict.fromkeys(early := self.early_imports(), [package_of(name) for name in early])
        for record in self._current():
            is_users = is_users_module(record.name)
            reachable = (name for name in record.effects if name in used or package_of(name) not in _STANDARD)
            if modules := [name for name in reachable if any(counts(one, is_users) for one in record.effects[name])]:
                found[record.name] = modules
        return found

    def early_imports(self) -> list[str]:
        """What was imported before the extension. Nobody saw those imports, so each may have changed any other."""
        names = (name for cell in self._cells.early for name in cell.imports)
        return [
            name
            for name in dict.fromkeys(names)
            if name in sys.modules and package_of(name) not in _STANDARD
            if not is_of_one_process(name)
        ]

    def take_early_modules(self, used: Set[str], evidence: Evidence) -> list[str]:
        """The modules that code before the extension may have changed, and that have not been compared yet.

        Comparing imports a module once more, so one of the user's waits for a cell that uses it.
        """
        names = {
            node.id
            for cell in self._cells.early
            for statement in cell.statements
            for node in ast.walk(statement)
            if isinstance(node, ast.Name)
        }
        values = [self._cells.namespace.get(name) for name in names]
        homes = {
            one.__name__ if issubclass(type(one), ModuleType) else home_of(one) for one in values if one is not None
        }
        touched = {package_of(home) for home in homes} | evidence.packages_reached_early
        is_any_library_used = any(self.is_library(one) for one in used - sys.stdlib_module_names)
        due = {
            package
            for package in touched - {"builtins", "__main__"}
            if package in used or (is_any_library_used and self.is_library(package))
        }
        modules = [name for name in self._early if package_of(name) in due - self._compared]
        self._compared |= due
        return modules


def _can_come_later(edit: Edit) -> bool:
    """Whether a library's import can do without an edit. Its conditions give it the numbers and texts that it names."""
    if is_users_module(edit.root):
        return is_generator(edit.value)
    return not edit.is_sure or type(edit.value) in _SETTINGS or edit.path[-1].kind == "setting"


def _directory() -> str:
    with contextlib.suppress(OSError):
        return os.getcwd()
    return ""


def _variables() -> dict[bytes, bytes]:
    return dict(getattr(os.environ, "_data", os.environb))


def _effects_among(events: Iterable[Event], record: ImportRecord, ledger: Ledger) -> Iterator[Effect]:
    """The changes that code could notice without having imported the module itself."""
    loaded, places = set(record.loaded), dict[int, tuple[str, str] | None]()
    for serial, kind, key, _ in events:
        if serial not in places:
            holder = ledger.holder_of(serial)
            places[serial] = holder and (holder.root, Edit(holder.root, holder.path, None).place)
        if (found := places[serial]) is None:
            continue
        module, place = found[0], f"{found[1]}.{key}" if kind == "attribute" else found[1]
        # Only code that has one of the import's classes can look up an entry under that class, or under its full name.
        home = key.rpartition(".")[0] if type(key) is str else home_of(key)
        is_behind_own_key = kind in ("item", "member") and home in loaded
        is_implied = f"{module}.".startswith(f"{record.name}.") or place in sys.modules
        if not (is_behind_own_key or is_implied or is_of_one_process(place) or is_set_up_apart(place)):
            yield Effect(module, serial, Step(kind, key), "._" not in f".{place}")
