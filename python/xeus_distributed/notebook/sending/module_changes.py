"""Chooses how each of the notebook's edits to modules goes with a cell, and refuses a cell that would miss one."""

from __future__ import annotations

import base64
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, NoReturn

from IPython.core.error import UsageError

from ...changes import packed
from ...changes.edits import Edit
from ...changes.tracker import Tracker, name_of
from ...common import cell_format
from ...common.import_entries import package_of
from ...transfer import scan, standard
from ...transfer.scan import Scan, TransferError, Want
from ...transfer.stand_in import StandIn
from ..text.body import Body
from ..user_names import UserNames
from . import own_modules

CloseOver = Callable[[list[Want]], dict[str, Scan]]
_LARGEST_PACKED = 8 << 20
_OF_THIS_PROCESS = "it holds something that belongs to the notebook's process"
_CURE = "Make the change in a cell that starts with %%distributed setup=NAME"


class ModuleChanges:
    """The notebook's edits to modules, as they go with one cell."""

    def __init__(self, tracker: Tracker, bodies: list[Body], packages: Set[str], in_ranks: Set[str]) -> None:
        """`packages` are used besides those of the `bodies`. `in_ranks` are the names that a group already has."""
        self._tracker, self._bodies, self._in_ranks = tracker, bodies, in_ranks
        self._imported = {*packages, *(name for body in bodies for name in body.all_imports)}
        self._modules: set[str] = set()
        self._earlier: list[tuple[list[str], str]] = []
        self._plugins: dict[str, list[str]] = {}
        self._names: Set[str] = frozenset()

    def add_to(
        self, values: UserNames, wants: list[Want], scans: dict[str, Scan], close_over: CloseOver
    ) -> dict[str, Scan]:
        """Adds each edit as a name, and returns the scans of all that is then wanted.

        The edits to packages that the cell uses go in one pickle with its names, so that what they share stays shared.
        """
        tracker, wants = self._tracker, list(wants)
        self._find_modules(scans)
        tracker.compare_early_modules(self._packages)
        pending = {**tracker.edits(), **self._stand_ins(scans)}
        self._names = set(pending)
        standard.use_stand_ins(tracker.verdict.stands_for)
        # What a library has made may pickle and yet not load, which must not cost the cell its names.
        passed_over = {name for name, edit in pending.items() if not edit.is_notebooks}
        while due := self._used_among(pending, scans).keys() - passed_over:
            for name in [name for name in pending if name in due]:
                if isinstance(found := _scans_of(name, edit := pending[name], values, close_over), dict):
                    wants.append(Want(name, True))
                    del pending[name]
                elif edit.is_sure or edit.path[-1].kind == "several":
                    refuse(f"`{edit.place}`", found)
                passed_over.add(name)
            scans = close_over(wants)
        unsendable = dict(enumerate([*tracker.lost_calls(), *tracker.verdict.unreadable]))
        for edit in self._used_among(unsendable, scans).values():
            refuse(f"`{edit.place}`", edit.value)
        present = {*scans, *self._in_ranks}
        for name, edit in pending.items():
            if name in tracker.verdict.packed:
                values.add(name, tracker.verdict.packed[name])
                wants.append(Want(name, True))
                continue
            wants += _add_apart(name, edit, values, close_over, present)
            if edit.is_bookkeeping and type(sent := values[name]) is packed.PackedEdit and sent.names == [name]:
                tracker.verdict.packed[name] = sent
        if pending:
            scans = close_over(wants)
        self._plugins = self._find_plugins(scans)
        self._pack_earlier(values, close_over)
        return scans

    def _stand_ins(self, scans: dict[str, Scan]) -> dict[str, Edit]:
        """Edits that put a stand-in where a call has left a connection or the like in a module.

        A rank that uses the stand-in fails with a message that gives the cure.
        """
        named = self._named_in(scans)
        return {
            name_of(edit): edit._replace(value=StandIn(_refusal(f"`{edit.place}`", _OF_THIS_PROCESS)))
            for edit, makers in self._tracker.verdict.lost
            if named.isdisjoint(makers)
        }

    def _named_in(self, scans: dict[str, Scan]) -> set[str]:
        of_bodies = (names for body in self._bodies for names in (body.usage.attributes, body.usage.reads))
        return set().union(*of_bodies, scans, *(found.findings.attributes for found in scans.values()))

    def uses(self, module: str, scans: dict[str, Scan]) -> bool:
        self._find_modules(scans)
        return module.partition(".")[0] in self._packages

    def _used_among(self, edits: Mapping[Any, Edit], scans: dict[str, Scan]) -> dict[Any, Edit]:
        self._find_modules(scans)
        packages = self._packages
        return {name: edit for name, edit in edits.items() if edit.package in packages}

    def _find_modules(self, scans: dict[str, Scan]) -> None:
        named = [*self._imported, *scan.imports_of(scans.values())]
        named += (name for found in scans.values() for name in found.findings.imports)
        self._modules = own_modules.with_their_imports(named, self._tracker.imports.is_library)

    @property
    def _packages(self) -> set[str]:
        return {name.partition(".")[0] for name in self._modules} - {"builtins"}

    def _find_plugins(self, scans: dict[str, Scan]) -> dict[str, list[str]]:
        found = self._tracker.imports.plugins(self._modules, self._named_in(scans))
        # A cell that uses only the standard library reaches no other module, whichever its ranks were forked with.
        if self._packages - {"xeus_distributed"} <= sys.stdlib_module_names:
            return {name: changed for name, changed in found.items() if not self._modules.isdisjoint(changed)}
        return found

    def first_imports(self) -> list[str]:
        """The libraries' modules that have changed a package which the cell uses. A template can import these."""
        packages, is_library = self._packages, self._tracker.imports.is_library
        return [
            name
            for name, changed in self._plugins.items()
            if is_library(package_of(name)) and not packages.isdisjoint(map(package_of, changed))
        ]

    def _pack_earlier(self, values: UserNames, close_over: CloseOver) -> None:
        """Packs the edits that were in place at each import and set-up, since what those compute depends on them."""
        setups = self._tracker.edits_before_setups
        codes = self._tracker.imports.edits_before({*self._packages, *map(package_of, self._plugins)})
        codes += [([file], setups[file]) for body in self._bodies if (file := body.source.filename) in setups]
        has_own_edits = any(not name.endswith(cell_format.BOOKKEEPING) for name in self._names)
        for modules, earlier in codes:
            edits = {}
            for name, edit in earlier.items():
                found = _scans_of(alias := f"<earlier {name}>", edit, values, close_over)
                is_small = isinstance(found, dict) and _size_of(found) < _LARGEST_PACKED
                if is_small and edit.root not in modules:
                    edits[name] = packed.pack(
                        edit, name, {needed: values[needed] for needed in found if needed != alias}
                    )
            if edits or has_own_edits:
                self._earlier.append((modules, base64.b64encode(pickle.dumps(edits)).decode()))

    def for_description(self) -> cell_format.ModuleChanges | None:
        undone = [name for name in self._in_ranks if cell_format.is_edit(name) and name not in self._names]
        if not (self._names or undone or self._earlier or self._plugins):
            return None
        return {"undone": undone, "earlier": self._earlier, "plugins": self._plugins}


def _scans_of(name: str, edit: Edit, values: UserNames, close_over: CloseOver) -> dict[str, Scan] | str:
    """The scans of the edit and of the globals that its code reads, or else why the edit cannot go."""
    values.add(name, edit)
    try:
        return close_over([Want(name, True)])
    except TransferError as error:
        return str(error).replace(f"{name}[2]", edit.place).removeprefix(f"`{name}`: ").replace(name, edit.place)


def _add_apart(name: str, edit: Edit, values: UserNames, close_over: CloseOver, present: Set[str]) -> Iterable[Want]:
    """Adds an edit that must not cost the cell an import or an error. The ranks have the `present` names anyway."""
    if isinstance(found := _scans_of(name, edit, values, close_over), str):
        if not (edit.is_sure or callable(edit.value)) or edit.path[-1].kind not in ("attribute", "item"):
            return []
        values.add(name, edit._replace(value=StandIn(_refusal(f"`{edit.place}`", found))))
        return [Want(name, True)]
    modules = scan.imports_of(found.values())
    # The notebook follows a random generator's state only if it went in the cell's own pickle.
    has_generators = any(scanned.findings.generators for scanned in found.values())
    if (
        (set(modules) <= {"builtins"} and not edit.is_bookkeeping)
        or has_generators
        or _size_of(found) > _LARGEST_PACKED
    ):
        return [Want(name, True)]
    values.add(
        name,
        packed.pack(
            edit, name, {needed: values[needed] for needed in found if needed != name and needed not in present}
        ),
    )
    return [Want(name, True), *(Want(needed, False) for needed in found.keys() & present)]


def _size_of(scans: dict[str, Scan]) -> int:
    return sum(found.findings.size for found in scans.values())


def _refusal(what: str, why: str) -> str:
    return f"the notebook's change to {what} cannot reach the ranks: {why}. {_CURE}"


def refuse(what: str, why: str) -> NoReturn:
    raise UsageError(_refusal(what, why))
