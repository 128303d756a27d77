"""What one of the notebook's imports depended on and changed, measured once as it ran."""

from __future__ import annotations

import base64
import contextlib
import functools
import os
import pickle
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ..common.cell_format import ImportConditions
from ..common.environment_variables import FIXED_AT_LAUNCH
from ..common.import_entries import package_of
from ..common.installed import is_users_module
from ..common.private_names import relied_on
from ..state import generators
from .bytecode import top_level_names
from .edits import Edit, Step, place_of
from .habits import readers_of
from .ledger import Event, Ledger
from .ownership import home_of, is_of_one_process, is_set_up_apart
from .watching import is_generator

SETTINGS = (bool, int, float, str, type(None))
_FIRST_ARGUMENTS = list(sys.argv)
MODULES_OF_A_LIBRARY = 30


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
        moved_from = self.directory if self.directory != current_directory() else ""
        own_modules = self._own_modules() if moved_from or self.arguments else set()
        for module in {*self.variables_read, *self.drawn_from, *self._settings_read, *own_modules}:
            variables = {
                name: (then, now)
                for name, then in self.variables_read.get(module, {}).items()
                if (now := os.environ.get(name)) not in (then, set_by_imports.get(name, then))
            }
            states, settings = self.drawn_from.get(module, {}), self._settings_read.get(module, [])
            if variables or states or settings or module in own_modules:
                yield {
                    "module": module,
                    "variables": variables,
                    "generators": base64.b64encode(pickle.dumps(states)).decode() if states else "",
                    "settings": settings,
                    "arguments": self.arguments if module in own_modules else None,
                    "directory": moved_from if module in own_modules else "",
                }

    @functools.cached_property
    def may_depend_on_edits(self) -> bool:
        """Whether the user's modules in this import may have used an earlier edit that no condition carries."""
        edited_packages = {package_of(edit.root) for edit in self.edits_before.values() if not _can_come_later(edit)}
        if not edited_packages or not edited_packages.isdisjoint(self.users_modules):
            return bool(edited_packages)
        import_of_needed = re.compile(rf"\b(from|import)\b.*\b({'|'.join(map(re.escape, edited_packages))})\b".encode())
        with contextlib.suppress(OSError, KeyError):
            files = (vars(sys.modules[name])["__file__"] for names in self.users_modules.values() for name in names)
            return any(import_of_needed.search(Path(file).read_bytes()) for file in files)
        return True

    def _own_modules(self) -> set[str]:
        """The user's modules, without those of a library in one of their folders."""
        return {name for names in self.users_modules.values() if len(names) < MODULES_OF_A_LIBRARY for name in names}

    @functools.cached_property
    def _settings_read(self) -> dict[str, list[tuple[str, str, Any]]]:
        """By library's module, the earlier settings that its top level names, itself or through their getters."""
        if not self.settings_before:
            return {}
        words = {place: {place[1], *readers_of(*place)} for place in self.settings_before}
        by_module = {}
        for module in set(self.loaded) - self._own_modules():
            named = top_level_names(sys.modules.get(module), set().union(*words.values()))
            if used := [(*place, value) for place, value in self.settings_before.items() if words[place] & named]:
                by_module[module] = used
        return by_module


class Recorder:
    """Fills in the `ImportRecord` of one outermost import, as each of its modules begins and ends."""

    def __init__(self, name: str, edits_before: Mapping[str, Edit]) -> None:
        self.record = ImportRecord(name, edits_before, directory=current_directory())
        if sys.argv != _FIRST_ARGUMENTS:
            self.record.arguments = list(map(str, sys.argv))
        self._stack: list[str] = []
        self._variables = current_variables()
        self._read: set[tuple[str, Any]] = set()
        # The list is made once, since a library that this import loads is only half there until the end.
        self._seeded = generators.seeded_modules()
        self._states: list[dict[str, Any]] = []
        self._starts: list[int] = []
        self._spans: dict[str, tuple[int, int]] = {}
        self._encode: Any = None
        # `encodekey` sees every use of `os.environ`, and has returned before a missing variable raises. So wrapping
        # it puts no frame of ours into that error's traceback.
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
        now = current_variables()
        changed = {os.fsdecode(name) for name, _ in self._variables.items() ^ now.items()}
        for module, name in self._read:
            if name not in changed and name not in FIXED_AT_LAUNCH:
                self.record.variables_read.setdefault(module, {})[name] = os.environ.get(name)
        if self._states and generators.have_left(self._states[0]):
            self._note_draws([*self._states, generators.states_of(self._seeded)])
        return {name: os.environ.get(name) for name in changed}

    def _note_draws(self, states: list[dict[str, Any]]) -> None:
        for module, (start, end) in self._spans.items():
            before = states[start]
            moved = (name for name in before if pickle.dumps(before[name]) != pickle.dumps(states[end].get(name)))
            if first_states := {name: before[name] for name in moved}:
                self.record.drawn_from[module] = first_states


def _can_come_later(edit: Edit) -> bool:
    """Whether a library's import can do without an edit. Its conditions give it the numbers and texts that it names."""
    if is_users_module(edit.root):
        return is_generator(edit.value)
    return not edit.is_sure or type(edit.value) in SETTINGS or edit.path[-1].kind == "setting"


def current_directory() -> str:
    with contextlib.suppress(OSError):
        return os.getcwd()
    return ""


def current_variables() -> dict[bytes, bytes]:
    return dict(getattr(os.environ, "_data", os.environb))


def effects_among(events: Iterable[Event], record: ImportRecord, ledger: Ledger) -> Iterator[Effect]:
    """The changes that code could notice without having imported the module itself."""
    loaded, places = set(record.loaded), dict[int, tuple[str, str] | None]()
    for serial, kind, key, _ in events:
        if serial not in places:
            holder = ledger.holder_of(serial)
            places[serial] = holder and (holder.root, place_of(holder.root, holder.path))
        if (root_and_place := places[serial]) is None:
            continue
        module, place = root_and_place[0], f"{root_and_place[1]}.{key}" if kind == "attribute" else root_and_place[1]
        # Only code that has one of the import's classes can look up an entry under that class, or under its full name.
        home = key.rpartition(".")[0] if type(key) is str else home_of(key)
        is_behind_own_key = kind in ("item", "member") and home in loaded
        is_implied = f"{module}.".startswith(f"{record.name}.") or place in sys.modules
        if not (is_behind_own_key or is_implied or is_of_one_process(place) or is_set_up_apart(place)):
            yield Effect(module, serial, Step(kind, key), "._" not in f".{place}")
