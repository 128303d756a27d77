"""The notebook's imports taken together: whose each package is, and what a rank has to repeat."""

from __future__ import annotations

import ast
import collections
import importlib.machinery
import os
import sys
from collections.abc import Mapping, Set
from types import ModuleType
from typing import Any

from ..common.cell_format import ImportConditions
from ..common.import_entries import package_of
from ..common.installed import is_users_module
from .edits import Edit, Step, attributes_of, read
from .evidence import Evidence
from .import_record import (
    MODULES_OF_A_LIBRARY,
    SETTINGS,
    Effect,
    ImportRecord,
    Recorder,
    current_directory,
    current_variables,
    effects_among,
)
from .ledger import Event, Ledger
from .ownership import home_of, is_of_one_process
from .plain_cells import PlainCells

_STANDARD = sys.stdlib_module_names
_EXTENSIONS = tuple(importlib.machinery.EXTENSION_SUFFIXES)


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
        if record.name in self._records or record.name in self._early:
            # A reload assigns a module's names anew, whatever the notebook had made of them.
            for serial, kind, key, _ in events:
                if (holder := self._ledger.holder_of(serial)) is not None and holder.root == record.name:
                    self._ledger.remove(serial, Step(kind, key))
        if record.name in sys.modules and not is_of_one_process(record.name):
            for effect in effects_among(events, record, self._ledger):
                record.effects.setdefault(effect.module, []).append(effect)
            self._records[record.name] = record

    def note_settings(self, events: list[Event]) -> None:
        """Keeps the numbers and texts that modules' globals have been given, for the imports that follow."""
        for serial, kind, name, before in events:
            if kind == "attribute" and type(before) in SETTINGS and (holder := self._ledger.holder_of(serial)):
                package, now = package_of(holder.root), read(holder.owner, Step(kind, name))
                # A large library's private globals are mostly its counters.
                is_private = name.startswith("_") and len(self._modules[package]) >= MODULES_OF_A_LIBRARY
                if not (holder.path or is_private or package in _STANDARD) and type(now) in SETTINGS:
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
        return len(self._modules[package]) >= MODULES_OF_A_LIBRARY or not is_users_module(
            self._first_module_of(package)
        )

    def is_copied_library(self, package: str) -> bool:
        """Whether a package in one of the user's folders can be imported ahead of a cell, as an installed one is."""
        if len(self._modules[package]) < MODULES_OF_A_LIBRARY or not is_users_module(self._first_module_of(package)):
            return False
        records = (record for record in self._current() if package in record.users_modules)
        return not any(record.may_depend_on_edits for record in records)

    def _first_module_of(self, package: str) -> str:
        """A module whose file tells whose the package is. A package without `__init__.py` has no file itself."""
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
        if self._conditions[0] != (state := (current_variables(), current_directory(), len(sys.modules))):
            of_modules = (entry for record in self._current() for entry in record.conditions(self._set_by_imports))
            self._conditions = state, sorted(of_modules, key=lambda conditions: conditions["module"])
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

        changed_by = dict.fromkeys(early := self.early_imports(), [package_of(name) for name in early])
        for record in self._current():
            is_users = is_users_module(record.name)
            reachable = (name for name in record.effects if name in used or package_of(name) not in _STANDARD)
            if modules := [
                name for name in reachable if any(counts(effect, is_users) for effect in record.effects[name])
            ]:
                changed_by[record.name] = modules
        return changed_by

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
            value.__name__ if issubclass(type(value), ModuleType) else home_of(value)
            for value in values
            if value is not None
        }
        touched = {package_of(home) for home in homes} | evidence.packages_reached_early
        is_any_library_used = any(self.is_library(package) for package in used - sys.stdlib_module_names)
        due = {
            package
            for package in touched - {"builtins", "__main__"}
            if package in used or (is_any_library_used and self.is_library(package))
        }
        modules = [name for name in self._early if package_of(name) in due - self._compared]
        self._compared |= due
        return modules
