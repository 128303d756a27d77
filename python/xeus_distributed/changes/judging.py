"""Turns the differences in modules into edits. Each travels, unless it is shown to belong to this process."""

from __future__ import annotations

import gc
import importlib.machinery
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .. import _core
from ..common.installed import is_users_module
from ..common.kinds import instance_of
from ..common.unseeded import is_unseeded
from ..transfer import standard
from ..transfer.references import SCALARS
from . import travelling
from .edits import (
    BOOKKEEPING,
    Edit,
    Kept,
    Mark,
    Original,
    Path,
    Step,
    attributes_of,
    follow,
    note_displaced,
    place_of,
    read,
)
from .evidence import Assignment, Evidence
from .habits import Habits
from .ledger import Holder
from .ownership import OF_KERNELS, home_of, is_of_one_process, is_set_up_apart, nearest_parts

_MANY_ENTRIES = 50
_LARGE_CACHE_ENTRIES, _LARGE_CACHE_BYTES = 5000, 16 << 20
_DEEPEST_SETTING = 5


class _Change(NamedTuple):
    holder: Holder
    step: Step
    before: Any
    now: Any
    is_written: bool
    """Whether the notebook's own code assigns this place."""
    holds_notebooks: bool
    """Whether the new value holds code of the notebook or the user, or the value of one of the notebook's variables."""
    is_reached: bool
    """Whether a function that the notebook has called mentions this place."""

    @property
    def edit(self) -> Edit:
        is_sure = self.is_written or (self.holds_notebooks and self.is_reached)
        return Edit(self.holder.root, (*self.holder.path, self.step), self.now, is_sure=is_sure)

    @property
    def habits(self) -> Habits:
        return Habits(self.holder, self.step)


class Verdict(NamedTuple):
    edits: list[Edit]
    lost: list[tuple[Edit, set[str]]]
    """What a call has made and a rank cannot have, each with the functions that make it."""
    stands_for: travelling.StandsFor


class Judge:
    """One pass over the differences, during which none of the user's code runs."""

    def __init__(self, watch: _core.ModuleWatch, evidence: Evidence, is_library: Callable[[str], bool]) -> None:
        self._watch, self._evidence, self._is_library = watch, evidence, is_library
        self._singletons = _objects_of_each_process()
        main = vars(sys.modules["__main__"])
        self._variables = {id(value) for name, value in list(main.items()) if _is_data(value) and name[:1] != "_"}
        self._compiled: dict[str, bool] = {}

    def of(self, holders: list[Holder]) -> Verdict:
        by_module: dict[str, list[_Change]] = {}
        for holder in holders:
            by_module.setdefault(holder.root, []).extend(self._changes_in(holder))
        verdict = Verdict([], [], {})
        for module, changes in by_module.items():
            if changes:
                verdict.edits.extend(_as_edits(module, self._that_can_go(changes, verdict), self._is_users(module)))
        return verdict

    def _changes_in(self, holder: Holder) -> Iterator[_Change]:
        place, package = place_of(holder.root, holder.path), holder.root.partition(".")[0]
        is_partial = self._keeps_compiled_state(package)
        if is_partial and len(holder.path) > _DEEPEST_SETTING or self._is_large_cache(holder):
            return
        if any(id(one) in self._singletons for one in holder.line):
            return
        names = {step.key for step in holder.path[:1] + holder.path[-1:] if step.kind != "item"}
        is_reached = any((package, name) in self._evidence.reached for name in names)
        for step, before, now in holder.changes():
            name = step.key if step.kind in ("attribute", "slot", "property") else None
            own_place = f"{place}.{name}" if name else place
            if is_of_one_process(own_place) or (before is Mark.UNKNOWN and self._is_each_process_own(now)):
                continue
            is_written = (id(holder.owner), name) in self._evidence.written
            parts = nearest_parts(step.key, *(now if step.kind == "contents" else [now]))
            homes = {home_of(part) for part in parts if type(part) not in SCALARS}
            holds_code = any(home == "__main__" or (self._is_users(home) and home != holder.root) for home in homes)
            holds_notebooks = holds_code or not self._variables.isdisjoint(map(id, parts))
            reached = is_reached or (package, name) in self._evidence.reached
            change = _Change(holder, step, before, now, is_written, holds_notebooks, reached)
            if is_set_up_apart(own_place) and not (step.kind == "attribute" and (holds_code or is_written)):
                continue
            if not is_written and (_is_from_an_import(change) or _is_of_the_kernel(homes, holds_code)):
                continue
            if is_written or holds_notebooks or not is_partial or self._is_a_setting(change, homes):
                yield change._replace(now=Original.of(now)) if _takes_a_patch_back(change) else change

    def _is_each_process_own(self, value: Any) -> bool:
        """Whether the value is a global generator or an unseeded one, or a method or default argument that holds one."""
        is_wrapper = type(value) in (tuple, MethodType, BuiltinMethodType)
        parts = gc.get_referents(value) if is_wrapper else [value]
        parts += (part.bit_generator for part in parts[:] if instance_of(part, "numpy.random", "Generator"))
        return any(id(part) in self._singletons or is_unseeded(part) for part in parts)

    def _is_users(self, module: str) -> bool:
        return is_users_module(module) and not self._is_library(module.partition(".")[0])

    def _keeps_compiled_state(self, package: str) -> bool:
        """Whether the package has compiled parts, so that only some of what it makes for itself could ever travel."""
        if not self._compiled:
            modules = ((name, attributes_of(module) or {}) for name, module in list(sys.modules.items()))
            suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
            compiled = (name for name, members in modules if str(members.get("__file__")).endswith(suffixes))
            self._compiled = dict.fromkeys(
                (*sys.stdlib_module_names, *(one.partition(".")[0] for one in compiled)), True
            )
        return package in self._compiled and self._is_library(package)

    def _is_a_setting(self, change: _Change, homes: set[str]) -> bool:
        """In a package with compiled state: whether the change is anything but what the package made as it worked.

        A rank makes that again, together with its other half in compiled code, and would trip over a part of it.
        """
        package, now = change.holder.root.partition(".")[0], change.now
        if type(now) is FunctionType or type(getattr(now, "__func__", None) if callable(now) else None) is FunctionType:
            return home_of(getattr(now, "__func__", now)).partition(".")[0] != package or "<" not in now.__qualname__
        if change.step.kind == "item" and type(change.step.key) is str and change.step.key in self._evidence.texts:
            return change.is_reached or _is_plain(now) or package not in sys.stdlib_module_names
        replaces = change.before is not Mark.ABSENT and now is not Mark.ABSENT and _is_plain(now)
        if change.step.kind == "cached" or not (change.is_reached or replaces):
            return False
        if change.step.kind in ("item", "member"):
            return type(change.step.key) is not tuple
        return change.is_reached or not change.habits.is_filled_on_demand()

    def _is_large_cache(self, holder: Holder) -> bool:
        """Whether a library has filled a table on demand with so much that sending it would slow every cell."""
        if not holder.path or not issubclass(type(holder.owner), dict):
            return False
        if (id(holder.owner), None) in self._evidence.written:
            return False
        values = [] if len(holder.before) > _LARGE_CACHE_ENTRIES else [read(holder.owner, one) for one in holder.before]
        if values and sum(map(_rough_size, values)) < _LARGE_CACHE_BYTES:
            return False
        values = values or list(dict.values(holder.owner))
        if self._is_library(holder.root.partition(".")[0]):
            cannot_differ = self._variables.isdisjoint(map(id, values))
        else:
            cannot_differ = SCALARS.issuperset(map(type, values))
        return cannot_differ and Habits(holder, next(iter(holder.before))).is_filled_on_demand()

    def _that_can_go(self, changes: list[_Change], verdict: Verdict) -> list[_Change]:
        """Leaves out what belongs to this process, and what a function has stored together with that."""
        trial, going, beside = travelling.Trial(self._watch), [], set()
        for change in changes:
            if (own := travelling.own_place_of(change.now, self._watch)) and change.before is not Mark.UNKNOWN:
                change = change._replace(now=own)
            if (
                change.is_written
                and travelling.is_lock(change.now)
                or not _belongs_here(change, trial)
                or change.edit.is_sure
                and change.step.kind != "cached"
                and not _is_made_on_demand(change)
            ):
                going.append(change)
            else:
                habits = change.habits
                beside |= {(id(change.holder.owner), name) for name in habits.stored_beside()}
                makers = habits.writers_with_arguments()
                if change.is_reached and makers and not habits.asks_for_pid() and change.step.kind == "attribute":
                    verdict.lost.append((change.edit, makers))
        verdict.stands_for.update(trial.stands_for)
        return [
            change
            for change in going
            if change.is_written
            or change.holds_notebooks
            or (type(change.now) is str and change.now in self._evidence.texts)
            or (id(change.holder.owner), change.step.key if change.step.kind != "item" else None) not in beside
        ]

    def of_assignment(self, module: str, path: Path, assignment: Assignment) -> Edit | None:
        """The edit for an assignment that no comparison shows: to compiled code, or of the value that was there.

        A number or a text that was assigned goes even if it is the old one, since the ranks' may be another.
        """
        place = place_of(module, path)
        if is_of_one_process(place) or is_set_up_apart(place):
            return None
        now = read(follow(sys.modules[module], path[:-1]), path[-1])
        if now is Mark.ABSENT or (
            path[-1].kind == "attribute" and not (assignment.is_certain and type(now) in SCALARS)
        ):
            return None
        return Edit(module, path, now, assignment.serial, assignment.is_certain)


def _as_edits(module: str, changes: list[_Change], is_users: bool) -> Iterator[Edit]:
    """Each change of the notebook's is an edit, which a group can follow by itself, unless there are very many."""
    own, rest = list[Edit](), list[Edit]()
    for change in changes:
        note_displaced(edit := change.edit, change.before)
        (own if is_users or change.is_written or change.holds_notebooks or change.is_reached else rest).append(edit)
    if len(own) > _MANY_ENTRIES:
        pairs = tuple((edit.path, edit.value) for edit in own)
        own = [Edit(module, (Step("several"),), pairs, is_sure=any(edit.is_sure for edit in own))]
    yield from own
    if rest:
        yield Edit(module, BOOKKEEPING, tuple((edit.path, edit.value) for edit in rest), is_sure=False)


def _belongs_here(change: _Change, trial: travelling.Trial) -> bool:
    key, now = change.step.key, change.now
    if not change.is_written:
        if type(now) is int and now == os.getpid() and change.habits.asks_for_pid():
            return True
        if travelling.holds_an_address(key, now):
            return True
        if type(now) in (bool, int) and change.habits.is_a_note_of_work_done():
            return True
    is_plain = type(key) in SCALARS and type(now) in SCALARS and not change.holder.path
    return not is_plain and trial.size_of((change.holder.path, key, now)) is None


def _is_made_on_demand(change: _Change) -> bool:
    return not change.is_written and change.habits.is_filled_on_demand()


def _objects_of_each_process() -> set[int]:
    """By id, the global generators and the like, which an adapter carries under whichever name a module has them."""
    default_generator = getattr(sys.modules.get("torch"), "__dict__", {}).get("default_generator", Mark.ABSENT)
    return {*standard.of_each_process(), id(default_generator)} - {id(Mark.ABSENT)}


def _is_data(value: Any) -> bool:
    return type(value) not in (*SCALARS, tuple) and not issubclass(type(value), ModuleType | type | FunctionType)


def _rough_size(value: Any) -> int:
    size = getattr(type(value), "nbytes", None) and value.nbytes
    return size if type(size) is int else sys.getsizeof(value, 0)


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return type(value) in (*SCALARS, Kept) or issubclass(type(value), type)


def _is_of_the_kernel(homes: set[str], holds_code: bool) -> bool:
    """Whether the value is a hook or a wrapper that this process has because it is a kernel."""
    return not holds_code and any(home.partition(".")[0] in OF_KERNELS for home in homes - {Kept.__module__})


def _takes_a_patch_back(change: _Change) -> bool:
    """Whether the place has its own function again, where another package's import had put one of its own."""
    if type(change.before) is not FunctionType or (original := Original.of(change.now)) is None:
        return False
    edit = change.edit
    is_at_home = edit.place == f"{getattr(edit.value, '__module__', '')}.{original.name}"
    return is_at_home and original.module.partition(".")[0] == edit.package != home_of(change.before).partition(".")[0]


def _is_from_an_import(change: _Change) -> bool:
    """Whether the change is a submodule, a name that a package loads on demand, or new code from `%autoreload`."""
    value, edit = change.now, change.edit
    if type(value) is CodeType:
        return value.co_filename == getattr(change.before, "co_filename", None)
    if change.before is not Mark.ABSENT or change.step.kind != "attribute":
        return False
    if issubclass(type(value), ModuleType):
        return sys.modules.get(edit.place) is value
    if not issubclass(type(value), type | FunctionType):
        return False
    return value.__name__ == change.step.key and home_of(value).partition(".")[0] == edit.package


def made_up_modules(texts: set[str], imported: set[str]) -> Mapping[str, Any]:
    """The modules that the notebook has put into `sys.modules` by hand, under a name that it spells out."""
    return {name: sys.modules[name] for name in sorted((texts & sys.modules.keys()) - imported - {"__main__"})}
