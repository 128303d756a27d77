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
from ...changes.tracker import Tracker
from ...common import cell_format
from ...common.installed import is_users_module
from ...transfer import scan
from ...transfer.scan import Scan, TransferError, Want
from ...transfer.stand_in import StandIn
from ..text.body import Body
from ..user_names import UserNames
from . import own_modules

CloseOver = Callable[[list[Want]], dict[str, Scan]]
_LARGEST_PACKED = 8 << 20
_CURE = "Make the change in a cell that starts with %%distributed setup=NAME"


class ModuleChanges:
    def __init__(self, tracker: Tracker, bodies: list[Body], packages: Set[str], in_ranks: Set[str]) -> None:
        """`packages` are used besides those of the `bodies`. `in_ranks` are the names that a group already has."""
        self._tracker, self._bodies, self._in_ranks = tracker, bodies, in_ranks
        self._imported = {*packages, *(name for body in bodies for name in body.all_imports)}
        self._modules: set[str] = set()
        self._earlier: dict[str, str] = {}
        self._names: Set[str] = frozenset()

    def add_to(
        self, values: UserNames, wants: list[Want], scans: dict[str, Scan], close_over: CloseOver
    ) -> dict[str, Scan]:
        """Adds each edit as a name, and returns the scans of all that is then wanted.

        The edits to packages that the cell uses go in one pickle with its names, so that what they share stays shared.
        """
        pending, wants = dict(self._tracker.edits()), list(wants)
        self._names = set(pending)
        if not (
            pending
            or self._tracker.generators_before
            or self._tracker.plugins
            or self._tracker.lost_calls()
            or any(self._tracker.edits_before.values())
        ):
            return scans
        while due := [
            name
            for name, edit in self._used_among(pending, scans).items()
            if edit.is_sure or is_users_module(edit.root)
        ]:
            for name in due:
                if isinstance(found := _scans_of(name, edit := pending.pop(name), values, close_over), dict):
                    wants.append(Want(name, True))
                elif edit.is_sure:
                    refuse(f"`{edit.place}`", found)
            scans = close_over(wants)
        for edit in self._used_among(dict(enumerate(self._tracker.lost_calls())), scans).values():
            refuse(f"`{edit.place}`", edit.value)
        present = {*scans, *self._in_ranks}
        for name, edit in pending.items():
            wants += _add_apart(name, edit, values, close_over, present)
        scans = close_over(wants)
        self._pack_earlier(values, close_over)
        return scans

    def uses(self, module: str, scans: dict[str, Scan]) -> bool:
        self._find_modules(scans)
        return module.partition(".")[0] in self._packages

    def _used_among(self, edits: Mapping[Any, Edit], scans: dict[str, Scan]) -> dict[Any, Edit]:
        self._find_modules(scans)
        packages = self._packages
        return {name: edit for name, edit in edits.items() if edit.package in packages}

    def _find_modules(self, scans: dict[str, Scan]) -> None:
        named = [*self._imported, *scan.imports_of(scans.values())]
        named += (name for one in scans.values() for name in one.findings.imports)
        self._modules = own_modules.with_their_imports(named)

    @property
    def _packages(self) -> set[str]:
        return {name.partition(".")[0] for name in self._modules} - {"builtins"}

    def _pack_earlier(self, values: UserNames, close_over: CloseOver) -> None:
        """What a module computes as it is imported depends on the edits that were made by then."""
        modules = {*self._modules, *self._plugins(), *(body.source.filename for body in self._bodies)}
        for code in modules & self._tracker.edits_before.keys():
            edits = {}
            for name, edit in self._tracker.edits_before[code].items():
                found = _scans_of(alias := f"<earlier {name}>", edit, values, close_over)
                if isinstance(found, dict) and sum(one.findings.size for one in found.values()) < _LARGEST_PACKED:
                    edits[name] = packed.pack(edit, name, {one: values[one] for one in found if one != alias})
            states = self._tracker.generators_before.get(code, {})
            if edits or states or self._names:
                self._earlier[code] = base64.b64encode(pickle.dumps((edits, states))).decode()

    def _plugins(self) -> dict[str, list[str]]:
        """The plugins and their packages. Ranks import much of the standard library, so only the cell's use counts."""
        unused = sys.stdlib_module_names - self._packages
        return {name: sorted(packages - unused) for name, packages in self._tracker.plugins.items()}

    def for_description(self) -> cell_format.ModuleChanges | None:
        undone = [name for name in self._in_ranks if cell_format.is_edit(name) and name not in self._names]
        if not (self._names or undone or self._earlier or self._tracker.plugins):
            return None
        return {"undone": undone, "earlier": self._earlier, "plugins": self._plugins()}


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
        if not edit.is_sure or edit.path[-1].kind not in ("attribute", "item"):
            return []
        values.add(name, edit._replace(value=StandIn(_refusal(f"`{edit.place}`", found))))
        return [Want(name, True)]
    modules = scan.imports_of(found.values())
    if set(modules) <= {"builtins"} or sum(one.findings.size for one in found.values()) > _LARGEST_PACKED:
        return [Want(name, True)]
    values.add(name, packed.pack(edit, name, {one: values[one] for one in found if one != name and one not in present}))
    return [Want(name, True), *(Want(one, False) for one in found.keys() & present)]


def _refusal(what: str, why: str) -> str:
    return f"the notebook's change to {what} cannot reach the ranks: {why}. {_CURE}"


def refuse(what: str, why: str) -> NoReturn:
    raise UsageError(_refusal(what, why))
