"""A rank's `__main__`: names in from the notebook, and results back."""

from __future__ import annotations

import builtins
import functools
import os
import sys
from types import ModuleType
from typing import Any

from .. import _core
from ..adapters import gpus
from ..transfer import anchors, parcel, survey
from ..transfer.pickler import Pickler
from ..transfer.rebuild import main_namespace
from . import link
from .holders import still_holding

ITEMS = "<items>"
"""The parcel's name for a sweep's items."""
PREDEFINED = ("rank", "local_rank", "world_size")
_SCALARS = {bool, int, float, str, bytes, type(None)}


class Namespace:
    def __init__(self) -> None:
        self.values = main_namespace()
        self.values.update({name: getattr(link, name) for name in PREDEFINED}, __builtins__=builtins, __cached__=None)
        self.assigned: set[str] = set()
        """What this rank's cells have assigned, which the notebook's values never replace."""
        self._before: dict[str, int] = {}

    def apply_changes(self, changes: dict[str, Any]) -> None:
        """What the notebook changed since the group's last cell."""
        for name, value in changes.get("environment", {}).items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        if "directory" in changes:
            os.chdir(changes["directory"])
        sys.path[:] = changes.get("path", sys.path)
        sys.argv[1:] = changes.get("args", sys.argv[1:])

    def receive(self, header: dict[str, Any], payload: str | None, trial: int | None) -> None:
        replaced: dict[str, Any] = {}

        def bind(name: str, value: Any) -> None:
            if name == anchors.NAME:
                anchors.hold(link.cell_serial, value)
            elif name == ITEMS:
                self.values[header["item_name"]] = gpus.with_own_gpu(value[trial])
            elif name not in self.assigned or name in header["push"]:
                self.assigned.discard(name)
                if name in self.values:
                    replaced[name] = self.values[name]
                self.values[name] = gpus.with_own_gpu(value)

        parcel.import_submodules(header["imports"])
        if payload is not None:
            parcel.Parcel(_core.Mapping(payload)).load(bind)
            if replaced and "group" in header:
                self._warn_of_holders(replaced, {*header["assigned"], *set(header["group"]["rebound"]) - self.assigned})

    def _warn_of_holders(self, replaced: dict[str, Any], renewed: set[str]) -> None:
        """The `renewed` names get a new value from this cell, or from the notebook when they are next used."""
        skipped = {*replaced, *renewed, "__builtins__"}
        kept = {name: value for name, value in self.values.items() if name not in skipped}
        for name, old in replaced.items():
            if holders := still_holding(old, self.values[name], kept):
                verb, them = ("refers", "it") if len(holders) == 1 else ("refer", "them")
                link.notice(
                    f"the ranks' `{'`, `'.join(map(str, holders))}` still {verb} to the `{name}` that was just "
                    f"replaced; create {them} again"
                )

    def mark(self) -> None:
        self._before = {name: id(value) for name, value in self.values.items()}

    def note_assignments(self, certain: set[str]) -> None:
        """`certain` covers assigning the very object that was there, which identity cannot show."""
        self.assigned |= certain | {name for name, value in self.values.items() if self._before.get(name) != id(value)}
        self.assigned &= self.values.keys()

    def plain_names(self) -> list[str]:
        """The assigned names whose values certainly hold no code."""
        return [name for name in self.assigned if isinstance(name, str) and _is_plain(self.values.get(name))]

    def pack(self, names: list[str], cell: dict[str, Any], progress: parcel.Progress) -> _core.MemoryFile:
        """The named values, and the cell's own helpers that their code needs and the notebook lacks."""
        notebook_names = set(cell["notebook_names"])
        for name in names:
            if name not in self.values:
                close = _core.nearest(name, [other for other in self.values if not other.startswith("__")])
                raise survey.TransferError(
                    f"cannot bring back `{name}`: this rank has no such name (the nearest is `{close}`)"
                )
        candidates = {
            name: value
            for name, value in self.values.items()
            if name in names or name not in notebook_names and not name.startswith("__")
        }
        try:
            wants = [survey.Want(name, True) for name in names]
            surveys = survey.survey_closure(
                candidates, wants, reassigned=candidates.keys(), measure=functools.partial(survey.survey, homeward=True)
            )
            needs = {name for found in surveys.values() for name in found.findings.needs}
            clashes = (needs & notebook_names & set(cell["assigned"])) - set(names)
            header = {
                "imports": survey.imports_of(surveys.values()),
                "clashes": sorted(name for name in clashes if not _is_imported(self.values.get(name))),
            }
            return parcel.write(
                {name: candidates[name] for name in surveys},
                header,
                functools.partial(Pickler, homeward=True),
                progress,
            )
        except survey.TransferError as error:
            raise survey.TransferError(f"cannot bring back {error}") from None
        except _core.Refusal as error:
            raise survey.TransferError(f"cannot bring back `{'`, `'.join(names)}`: {error}") from None


def _is_imported(value: Any) -> bool:
    return isinstance(value, ModuleType) or (hasattr(value, "__qualname__") and value.__module__ != "__main__")


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind in (list, tuple, dict):
        return len(value) <= 1000 and _SCALARS.issuperset(map(type, value.values() if kind is dict else value))
    is_array = (kind.__module__, kind.__name__) == ("numpy", "ndarray") and not value.dtype.hasobject
    return kind in _SCALARS or is_array or (kind.__module__, kind.__name__) == ("torch", "Tensor")
