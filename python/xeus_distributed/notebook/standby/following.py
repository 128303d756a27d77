"""The notebook's imports of installed packages, in their order, which templates follow."""

from __future__ import annotations

import sys
import threading
from importlib.machinery import ModuleSpec
from types import FrameType

from ... import _core
from ...changes.imports import Imports
from ...changes.ownership import OF_KERNELS
from ...common.cell_format import ImportConditions
from ...common.import_entries import package_of, packages_of
from ...common.import_hooks import around_loads
from ...common.installed import is_users_module, is_users_spec
from . import early_imports

# A rank is no kernel, and libraries take these modules as a sign that they are in one.
_NOT_FOLLOWED = sys.stdlib_module_names | OF_KERNELS | {"google"}


class NotebookImports:
    """Watches the notebook's imports, and tells which of them a template should repeat."""

    def __init__(self, imports: Imports) -> None:
        self._imports = imports
        early_imports.recognise_libraries_with(imports.is_copied_library)
        early = (name for name in imports.early_imports() if not early_imports.is_the_users(name))
        self._entries = list(filter(_is_worth_following, early))
        self._packages = set(packages_of(self._entries))
        """The packages whose parts are followed as they load, as the lazy parts of transformers do."""
        self._first = 0
        self._needed: set[str] = set()
        self._depth = 0
        self._is_following = False
        around_loads(self._before_load, self._after_load)

    def for_cell(self, wanted: list[str]) -> list[str]:
        self._needed.update(packages_of(wanted))
        earlier = [entry for entry in self._entries[: self._first] if package_of(entry) in self._needed]
        return [entry for entry in earlier + self._entries[self._first :] if entry in sys.modules]

    def conditions(self, options: _core.Options) -> list[ImportConditions]:
        """The conditions of the imports that a template may run."""
        found = self._imports.conditions() if options.state else []
        return [condition for condition in found if not early_imports.is_the_users(condition["module"])]

    def start_afresh(self) -> None:
        """After the user has stopped the templates, new ones import only those earlier packages that cells need."""
        self._first, self._needed = len(self._entries), set()

    def _before_load(self, spec: ModuleSpec) -> None:
        if _is_other_thread() or is_users_spec(spec):
            return
        self._depth += 1
        if self._depth == 1:
            is_asked_for = package_of(spec.name) in self._packages or _is_imported_by_user(sys._getframe(1))
            self._is_following = is_asked_for and spec.name not in sys.modules and _is_worth_following(spec.name)
        if self._is_following and _is_worth_following(spec.name):
            self._packages.add(package_of(spec.name))

    def _after_load(self, spec: ModuleSpec) -> None:
        if _is_other_thread():
            return
        if is_users_spec(spec):
            is_whole = "." not in spec.name and spec.name in sys.modules
            if is_whole and self._imports.is_copied_library(spec.name):
                self._entries.append(spec.name)
            return
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0 and self._is_following and spec.name in sys.modules and spec.has_location:
            self._entries.append(spec.name)


def _is_other_thread() -> bool:
    return threading.get_ident() != threading.main_thread().ident


def _is_worth_following(entry: str) -> bool:
    return package_of(entry) not in _NOT_FOLLOWED


def _is_imported_by_user(frame: FrameType | None) -> bool:
    while frame is not None and "importlib" in str(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return frame is not None and is_users_module(frame.f_globals.get("__name__"))
