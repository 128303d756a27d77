"""Keeps every module as its import left it, and says what the notebook has changed since."""

from __future__ import annotations

import ast
import contextlib
import sys
import threading
from collections.abc import Iterator, Mapping, Set
from importlib.machinery import ModuleSpec
from typing import Any

from .. import _core
from ..common import cell_format
from ..common.import_entries import package_of
from ..common.import_hooks import around_loads
from ..common.installed import is_users_module, is_users_spec
from ..common.kinds import is_data
from ..transfer import fingerprints
from ..transfer.garbage import collection_paused
from . import judging, watching
from .edits import Edit, Step, attributes_of, is_same, place_of, read
from .evidence import Evidence
from .import_record import Recorder
from .imports import Imports
from .ledger import Ledger
from .ownership import is_of_one_process
from .plain_cells import PlainCells


class _Loading(threading.local):
    """The imports that are under way on one thread."""

    def __init__(self) -> None:
        self.stack: list[str] = []
        self.finished: dict[str, list[str]] = {}
        """By package, the modules that are not watched yet because the package's own `__init__` is still running."""
        self.recorder: Recorder | None = None


class Tracker:
    """Finds what the notebook has changed in modules, as edits for the ranks.

    It looks at all modules before and after each outermost import. A rank repeats the imports, so only the changes
    between imports become edits. Those are worked out when a distributed cell asks, and plain cells pay only the looks.
    """

    def __init__(self, cells: PlainCells) -> None:
        self.cells = cells
        self._rules = watching.Rules()
        self._watch = _core.ModuleWatch(self._rules)
        self._ledger = Ledger(self._watch)
        self.imports = Imports(self._ledger, cells)
        self._watched: dict[str, Any] = {}
        self._waiting: list[list[str]] = []
        self._in_use = threading.Lock()
        """Held while the watch works. Reading a value can import a module, and so can another thread.

        No helper takes it for its caller, since a Stop can come between any two lines of Python and leave it held.
        """
        self._loading = _Loading()
        self._imported = {name for name, module in sys.modules.items() if _has_own_spec(name, module)}
        self._evidence = Evidence()
        self._verdict = judging.Verdict()
        self._edits: dict[str, Edit] = {}
        self._is_current = self._is_judged_in_this_cell = False
        self.edits_before_setups: dict[str, Mapping[str, Edit]] = {}
        by_package: dict[str, list[str]] = {}
        for name in list(sys.modules):
            by_package.setdefault(name if is_users_module(name) else package_of(name), []).append(name)
        self._waiting += by_package.values()
        with self._in_use, collection_paused():
            self._add_waiting()
            self._watch.look(is_quick=True, adopts=True)
            around_loads(self._before_load, self._after_load)

    def forget(self) -> None:
        """Marks the last comparison as old. Comparing takes milliseconds, so it is redone only after other code ran."""
        self._is_current = self._is_judged_in_this_cell = False

    def edits(self) -> Mapping[str, Edit]:
        """The edits, by a name that no variable can have. An edit stays the same object for as long as it holds."""
        if not self._is_current:
            with self._in_use, collection_paused():
                self._add_waiting()
                self._judge()
            self._is_current = True
        return self._edits

    @property
    def verdict(self) -> judging.Verdict:
        self.edits()
        return self._verdict

    def digest_of_edits(self) -> str:
        """Changes with what the notebook has done to modules, and is the same in a new kernel that does the same."""
        if (verdict := self.verdict).digest is None:
            of_notebook = (
                edit for edit in self._edits.values() if edit.is_notebooks and not watching.is_generator(edit.value)
            )
            fingerprint = fingerprints.of(
                sorted(((edit.place, edit.value) for edit in of_notebook), key=lambda pair: pair[0])
            )
            verdict.digest = (fingerprint.contents + fingerprint.weights).hex()
        return verdict.digest

    def lost_calls(self) -> list[Edit]:
        return list(self._read_evidence().lost_calls.values())

    def compare_early_modules(self, used: Set[str]) -> None:
        """Finds the changes from before the extension was loaded that a cell with the `used` packages could meet."""
        if self.cells.early and (modules := self.imports.take_early_modules(used, self._read_evidence())):
            from . import reference

            # Of a compiled library only settings can travel, and those lie near the top.
            is_compiled = self.imports.is_compiled_library
            depths = {name: 2 if is_compiled(package_of(name)) else 100 for name in modules if name in self._watched}
            with self._in_use, collection_paused():
                self._add_waiting()
                for difference in reference.differences(depths, self._watch):
                    self._ledger.add_early(*difference)
            self._is_current = False

    def places_of(self, values: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
        """For each value that is a module's own data: that module, and the value's name there."""
        places = {}
        for name, value in values.items():
            place = self._watch.place_of_address(id(value)) if is_data(value) and type(value) is not tuple else None
            if place and len(place[1]) == 1 and read(sys.modules.get(place[0]), Step(*place[1][0])) is value:
                places[name] = place[0], place[1][0][1]
        return places

    @contextlib.contextmanager
    def repeated_in_ranks(self, filename: str, tree: ast.Module) -> Iterator[None]:
        """Wraps a block that runs a set-up, whose changes are no edits, since ranks run the set-up too."""
        self.forget()
        self.edits_before_setups[filename] = _without_bookkeeping(self.edits())
        try:
            yield
        finally:
            with self._in_use, collection_paused():
                self._add_waiting()
                for serial, kind, key, _ in self._watch.look(is_quick=False, adopts=True):
                    self._ledger.remove(serial, Step(kind, key))
                self._watch.take_captured()
                for module, path in self._read_evidence().read_setup(tree, self.cells.namespace):
                    self._ledger.remove_at(module, path)
            self.forget()

    def _add_waiting(self) -> None:
        while self._waiting:
            self._add(self._waiting.pop(0))

    def _add(self, names: list[str]) -> None:
        modules = {}
        for name in names:
            module = sys.modules.get(name)
            home = (attributes_of(module) or {}).get("__name__", name)
            is_alias = home != name and sys.modules.get(home) is module
            if (
                module is not None
                and self._watched.get(name) is not module
                and not (is_alias or is_of_one_process(name))
            ):
                if name in self._watched:
                    self._watch.remove(name)
                modules[name] = self._watched[name] = module
        self.imports.note_modules(modules)
        self._rules.takes_digests = not self.imports.is_compiled_library(package_of(names[0]))
        try:
            self._watch.add(modules)
        finally:
            self._rules.takes_digests = True

    def _before_load(self, spec: ModuleSpec) -> None:
        loading = self._loading
        # Only the main thread's imports are recorded, since the notebook's code runs on during another thread's.
        if not loading.stack and _is_main_thread() and not spec.name.startswith("xeus_distributed."):
            loading.recorder = self._begin_import(spec)
        loading.stack.append(spec.name)
        if loading.recorder is not None:
            loading.recorder.begin_module(spec.name)

    def _begin_import(self, spec: ModuleSpec) -> Recorder | None:
        if self._in_use.locked():
            return None
        with self._in_use, collection_paused():
            self._add_waiting()
            self._ledger.add(events := self._watch.look(is_quick=True, adopts=False))
            self.imports.note_settings(events)
            # What one of the user's modules computes as it is imported may depend on any edit so far.
            if is_users_spec(spec) and (events or not self._is_judged_in_this_cell):
                self._is_judged_in_this_cell = True
                # An object that cannot be read must not break a plain import. The next distributed cell reports it.
                with contextlib.suppress(Exception):
                    self._judge()
            return Recorder(spec.name, _without_bookkeeping(self._edits) if is_users_spec(spec) else {})

    def _after_load(self, spec: ModuleSpec) -> None:
        loading, package = self._loading, package_of(spec.name)
        del loading.stack[-1:]
        if spec.name in sys.modules:
            self._imported.add(spec.name)
            loading.finished.setdefault(package, []).append(spec.name)
        # Whoever imports any part of a package runs all that its `__init__` imports, so those are watched together.
        if package in loading.finished and package not in loading.stack:
            self._waiting.append(loading.finished.pop(package))
            if spec.name == package and not is_users_spec(spec):
                self.imports.note_importers(package, [name for name in loading.stack if "." not in name])
            if not self._in_use.locked():
                with self._in_use, collection_paused():
                    self._add_waiting()
        if (recorder := loading.recorder) is not None:
            recorder.end_module(spec.name, is_users_spec(spec))
            if not loading.stack:
                loading.recorder = None
                self._end_import(recorder)

    def _end_import(self, recorder: Recorder) -> None:
        self._is_current = False
        if self._in_use.locked():
            self.imports.add(recorder, [])
            return
        with self._in_use, collection_paused():
            self._add_waiting()
            self.imports.add(recorder, self._watch.look(is_quick=True, adopts=True))

    def _read_evidence(self) -> Evidence:
        self._evidence.read_cells(self.cells)
        return self._evidence

    def _is_in_users_module(self, address: int) -> bool:
        place = self._watch.place_of_address(address)
        return place is not None and not self.imports.is_library(package_of(place[0]))

    def _judge(self) -> None:
        for name in [name for name, module in self._watched.items() if sys.modules.get(name) is not module]:
            self._watch.remove(name)
            del self._watched[name]
        self._rules.count_generators_as_drawn_from(self._is_in_users_module)
        self._ledger.add(self._watch.look(is_quick=False, adopts=False))
        self._ledger.add(self._watch.take_captured())
        self._ledger.forget_the_dropped()
        evidence = self._read_evidence()
        self._verdict = judging.judge(self._ledger.holders(), evidence, self._watch, self.imports)
        edits = {}
        for edit in [*judging.of_made_up_modules(evidence, self._imported), *self._verdict.edits]:
            if (latest := evidence.assignments.get((edit.root, edit.path))) is not None:
                edit = edit._replace(serial=latest.serial)
            earlier = self._edits.get(name := name_of(edit))
            is_unchanged = earlier is not None and is_same(tuple(earlier[2:]), tuple(edit[2:]))
            edits[name] = earlier if earlier is not None and is_unchanged else edit
        self._edits = edits


def _without_bookkeeping(edits: Mapping[str, Edit]) -> dict[str, Edit]:
    return {name: edit for name, edit in edits.items() if not edit.is_bookkeeping}


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


def _has_own_spec(name: str, module: Any) -> bool:
    return getattr((attributes_of(module) or {}).get("__spec__"), "name", None) == name


def name_of(edit: Edit) -> str:
    """The edit's name in a parcel.

    A hash stands for the keys of dictionaries, since a key may be a secret, and two keys may be spelt alike.
    """
    if edit.is_bookkeeping:
        return f"<{edit.root}{cell_format.BOOKKEEPING}"
    path = [step for step in edit.path if step.kind not in ("item", "member")]
    return f"<{place_of(edit.root, path)}. {hash(edit.path) % 2**64:x}>"
