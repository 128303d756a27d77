"""Keeps every module as its import left it, and says what the notebook has changed since."""

from __future__ import annotations

import ast
import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from importlib.machinery import ModuleSpec
from pathlib import Path as File
from typing import Any, NamedTuple

from ..common.import_hooks import around_loads
from ..common.installed import is_users_module, is_users_spec
from ..common.kinds import stage_of
from ..state import generators
from ..transfer import made_up
from ..transfer.garbage import collection_paused
from . import judging, outline, uses
from .baseline import Baseline, Difference
from .edits import Edit, Path, Step, attributes_of, is_same, note_displaced
from .evidence import Evidence
from .history import History
from .lookup import Scope

_MOST_FILES_READ = 30


class _Differences(NamedTuple):
    installed: list[Difference]
    of_users: list[tuple[str, Path, Any]]

    def by_place(self) -> dict[Any, Any]:
        places = {(id(one.node), one.step): one.now for one in self.installed}
        return places | {(module, path): now for module, path, now in self.of_users}


class _Import(threading.local):
    """The outermost import that is under way on a thread."""

    def __init__(self) -> None:
        self.depth = 0
        self.loaded: list[str] = []
        self.before: _Differences | None = None
        """The differences before the import, if it is of one of the user's modules."""
        self.changed_before: dict[int, tuple[Any, ...]] | None = None
        """The contents of the changed containers before the import, if it is of an installed module."""
        self.variables_before: dict[bytes, bytes] = {}


class Tracker:
    def __init__(self, history: History) -> None:
        self.history = history
        self.edits_before: dict[str, Mapping[str, Edit]] = {}
        """By the user's module or the set-up's file: the edits that were in effect as the notebook ran that code."""
        self.generators_before: dict[str, dict[str, Any]] = {}
        """The states of the seeded generators before the import of each module of the user's that drew from them."""
        self.plugins: dict[str, set[str]] = {}
        """The user's modules whose import changed other packages, with those packages."""
        self._set_by_imports: dict[bytes, bytes | None] = {}
        self._baseline = Baseline()
        self._outlines: dict[str, tuple[Any, outline.Part]] = {}
        self._evidence = Evidence(self._baseline)
        self._edits: dict[str, Edit] = {}
        self._imported = {name for name, module in sys.modules.items() if _has_own_spec(name, module)}
        self._is_current = False
        self._import = _Import()
        with collection_paused():
            for name in list(sys.modules):
                self._add(name)
        around_loads(self._before_load, self._after_load)

    def forget(self) -> None:
        """Marks the last comparison as old. Comparing takes milliseconds, so it is redone only after other code ran."""
        self._is_current = False

    def edits(self) -> Mapping[str, Edit]:
        """The edits, by a name that no variable can have. An edit stays the same object for as long as it holds."""
        if not self._is_current:
            self._judge(self._compare())
            self._is_current = True
        return self._edits

    def lost_calls(self) -> list[Edit]:
        return list(self._evidence.lost_calls.values())

    def overridden_variables(self) -> list[str]:
        """The environment variables that an import has set, and that the notebook has changed since."""
        return [
            os.fsdecode(name) for name, value in list(self._set_by_imports.items()) if os.environb.get(name) != value
        ]

    def places_of(self, values: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
        """For each value that is a module's own data: that module, and the value's name there."""
        places = {}
        for name, value in values.items():
            if (node := self._baseline.node_of(value)) and len(path := node.path) == 1 and stage_of(value) == 3:
                places[name] = node.module, path[0].key
        names = {id(value): name for name, value in values.items() if stage_of(value) == 3 and type(value) is not tuple}
        for module, (_, part) in reversed(self._outlines.items()) if names else ():
            for step, inner in (part.parts or {}).items():
                if type(inner.token) is tuple and outline.stands_for(
                    inner.token, values.get(names.get(inner.token[0], ""))
                ):
                    places[names[inner.token[0]]] = module, step.key
        return places

    @contextlib.contextmanager
    def repeated_in_ranks(self, filename: str, tree: ast.Module) -> Iterator[None]:
        """Wraps a block that runs a set-up, whose changes are no edits, since ranks run the set-up too."""
        self._judge(before := self._compare())
        self.edits_before[filename] = self._edits
        try:
            yield
        finally:
            self._absorb(before, [(tree, vars(sys.modules["__main__"]))], takes_over=True)

    def _add(self, name: str) -> None:
        # A module that cannot be looked into must not break its import. Assignments to it are still found.
        with contextlib.suppress(Exception):
            if not is_users_module(name):
                self._baseline.add(name)
            elif name not in ("__main__", "__mp_main__"):
                self._outlines[name] = sys.modules[name], outline.Outliner(name).outline(sys.modules[name])

    def _before_load(self, spec: ModuleSpec) -> None:
        if _is_ours(spec):
            return
        current = self._import
        current.depth += 1
        if current.depth == 1:
            current.variables_before = dict(os.environb)
        if is_users_spec(spec):
            self.generators_before[spec.name] = generators.seeded_states()
        # Beside another thread's import, the notebook's own code goes on changing things.
        if current.depth == 1 and threading.get_ident() == threading.main_thread().ident:
            with contextlib.suppress(Exception):
                if is_users_spec(spec):
                    self._judge(before := self._compare())
                    current.before = before
                else:
                    current.changed_before = self._baseline.changed_contents()

    def _after_load(self, spec: ModuleSpec) -> None:
        if _is_ours(spec):
            return self._imported.add(spec.name)
        current = self._import
        try:
            if (states := self.generators_before.pop(spec.name, None)) and generators.have_left(states):
                self.generators_before[spec.name] = states
            if spec.name in sys.modules:
                current.loaded.append(spec.name)
                self._imported.add(spec.name)
                if is_users_spec(spec):
                    self._add_users_module(spec.name)
            if current.depth == 1:
                self._end_import(spec.name)
        finally:
            current.depth -= 1

    def _add_users_module(self, name: str) -> None:
        earlier = self._outlines.get(name)
        self._add(name)
        self.edits_before[name] = {one: edit for one, edit in self._edits.items() if edit.root != name}
        self.plugins.pop(name, None)
        if earlier is not None and earlier[0] is sys.modules[name]:
            # A reload leaves the attributes alone that the file does not assign.
            parts, now = self._outlines[name][1].parts or {}, attributes_of(earlier[0]) or {}
            for edit in (one for one in self._edits.values() if one.root == name and len(one.path) == 1):
                if edit.path[0] not in (earlier[1].parts or {}) and now.get(edit.path[0].key) is edit.value:
                    parts.pop(edit.path[0], None)

    def _end_import(self, outermost: str) -> None:
        current = self._import
        loaded, before, changed_before = current.loaded, current.before, current.changed_before
        current.loaded, current.before, current.changed_before, self._is_current = [], None, None, False
        for variable, _ in current.variables_before.items() ^ dict(os.environb).items():
            self._set_by_imports[variable] = os.environb.get(variable)
        if changed_before is not None:
            # What a library's import does to other modules, it does in a rank too.
            with contextlib.suppress(Exception):
                self._baseline.accept_since(changed_before)
        own = [name for name in loaded if is_users_module(name)]
        with collection_paused():
            for name in (name for name in loaded if name not in own):
                self._add(name)
        if before is not None and outermost in own:
            with contextlib.suppress(Exception):
                if changed := self._absorb(before, list(_sources_of(own[-_MOST_FILES_READ:])), takes_over=False):
                    self.plugins[outermost] = changed

    def _compare(self) -> _Differences:
        of_users = []
        for name, (module, part) in list(self._outlines.items()):
            if sys.modules.get(name) is module:
                of_users += [(name, *one) for one in outline.Outliner(name).differences(part, module)]
            else:
                del self._outlines[name]
                self.edits_before.pop(name, None)
                self.plugins.pop(name, None)
        return _Differences(self._baseline.differences(), of_users)

    def _judge(self, differences: _Differences) -> None:
        self.history.add_to(evidence := self._evidence)
        found: list[Edit | None] = list(evidence.calls.values())
        for container in evidence.early_containers.values():
            with contextlib.suppress(Exception):
                found += judging.of_early_container(container, evidence.reached[id(container.value)])
        for (module, path), assignment in evidence.assignments.items():
            with contextlib.suppress(Exception):
                found.append(judging.of_assignment(module, path, assignment, self._baseline))
        for name in sorted(evidence.module_names & sys.modules.keys() - self._imported - {"__main__"}):
            made_up.note(name)
            found.append(Edit("sys", (Step("attribute", "modules"), Step("item", name)), sys.modules[name]))
        for one in differences.installed:
            found.append(edit := judging.of_installed(one, evidence))
            note_displaced(edit, one.before)
        for module, path, now in differences.of_users:
            found.append(edit := judging.of_users_module(module, path, now, evidence))
            note_displaced(edit, outline.token_at(self._outlines[module][1], path))
        edits = {}
        for edit in filter(None, found):
            if (latest := evidence.assignments.get((edit.root, edit.path))) is not None:
                edit = edit._replace(serial=latest.serial)
            earlier = self._edits.get(name := _name_of(edit))
            is_unchanged = earlier is not None and is_same(tuple(earlier[2:]), tuple(edit[2:]))
            edits[name] = earlier if earlier is not None and is_unchanged else edit
        self._edits = edits

    def _absorb(self, before: _Differences, code: list[tuple[ast.Module, Any]], takes_over: bool) -> set[str]:
        """Makes the code's changes a part of the state that ranks start from. Returns the packages that it changed.

        Code that `takes_over` also does so for the places that it assigned, whatever they held before.
        """
        evidence, earlier, now = Evidence(self._baseline), before.by_place(), self._compare()
        for tree, variables in code:
            reading = uses.Reading({}, variables.get("__package__") or "").read_all(tree.body)
            evidence.add(reading, Scope(variables), 0, False, lambda name, line: False)
        taken = evidence.assignments.keys() if takes_over else set()

        def is_new(key: Any, place: tuple[str, Path], value: Any) -> bool:
            return key not in earlier or not is_same(earlier[key], value) or place in taken

        edits: list[Edit | None] = [*evidence.calls.values(), *evidence.lost_calls.values()]
        for one in now.installed:
            if is_new((id(one.node), one.step), (one.node.module, (*one.node.path, one.step)), one.now):
                edits.append(judging.of_installed(one, evidence))
                self._baseline.accept(one)
        for module, path, value in now.of_users:
            if is_new((module, path), (module, path), value):
                edits.append(judging.of_users_module(module, path, value, evidence))
                outline.accept(self._outlines[module][1], path, sys.modules[module], outline.Outliner(module))
        self._evidence.withdraw(evidence)
        self._is_current = False
        unseen = {root for (root, _), one in evidence.assignments.items() if one.is_certain}
        return {root.partition(".")[0] for root in (*unseen, *(one.root for one in edits if one and one.is_sure))}


def _is_ours(spec: ModuleSpec) -> bool:
    """The first cell imports many of this package's modules, and each import would compare every module twice."""
    return spec.name.startswith("xeus_distributed.")


def _has_own_spec(name: str, module: Any) -> bool:
    return getattr((attributes_of(module) or {}).get("__spec__"), "name", None) == name


def _sources_of(modules: list[str]) -> Iterator[tuple[ast.Module, Any]]:
    for module in map(sys.modules.__getitem__, modules):
        with contextlib.suppress(OSError, SyntaxError, ValueError, TypeError):
            yield uses.parse(File(module.__file__).read_bytes()), vars(module)  # type: ignore[arg-type]


def _name_of(edit: Edit) -> str:
    keys = [step.key for step in edit.path if step.kind in ("item", "member") and type(step.key) not in (str, int)]
    last: Step = edit.path[-1]
    detail = [last.key[1]] if last.kind == "call" else [last.kind] if last.key is None else []
    return f"<{' '.join([edit.place, *detail, *(f'{hash(key):x}' for key in keys)])}>"
