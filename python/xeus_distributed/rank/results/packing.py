"""Chooses what goes back with a rank's named values, and writes it all as a parcel in memory or on the disk."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from ... import _core
from ...common import notices
from ...common.cell_format import Description
from ...common.kinds import instance_of
from ...node import node_paths
from ...transfer import carried_modules, parcel, scan, stored_code, stored_parcel
from ...transfer.loans import borrowing, frozen
from ...transfer.pickler import Pickler
from ...transfer.regions import Later
from ...transfer.way_back import WayBack
from .. import frameworks


class Packing:
    """For one moment: no value may change between `choose` and the writing."""

    def __init__(self, values: Mapping[str, Any], cell: Description, way_back: WayBack) -> None:
        self.values, self.way_back = dict(values), way_back
        self.header: dict[str, Any] = {}
        self._cell = cell
        self._scans: dict[str, scan.Scan] = {}
        self.forget_scans()

    def forget_scans(self) -> None:
        """Call after a change to the way back."""
        self.measure = scan.ScanCache(to_notebook=True, way_back=self.way_back)

    def leave_out_process_parts(self, name: str) -> None:
        """A model may hold a live loader, a trainer or a lock, and is worth having without."""
        if not instance_of(value := self.values[name], "torch.nn", "Module"):
            return
        with contextlib.suppress(Exception):
            self.measure(value)
            return
        if paths := frameworks.load("process_parts").leave_out(value, self.way_back):
            self.forget_scans()
            parts = notices.quoted(f"{name}.{one}" for one in paths)
            notices.say(f"`{name}` comes back without {parts}, which cannot leave the rank's process")

    def choose(self, names: list[str], linked: Iterable[str] = (), companions: Iterable[str] = ()) -> None:
        """Takes the names, their companions, those of `linked` that share their tensors, and their code's helpers."""
        self._scans = self._close_over(names)
        pulled = {
            one for name in self._scans.keys() & self._cell["pull"] for one in self._scans[name].findings.storages
        }
        along = list(companions)
        for name in (name for name in linked if name in self.values and name not in (*names, *along)):
            with contextlib.suppress(Exception):
                along += [name] if pulled & self.measure(self.values[name]).findings.storages else []
        if along:
            self._scans = self._close_over(names + along)
        findings = [one.findings for one in self._scans.values()]
        self.header |= {
            "wanted": names,
            "linked": along,
            "imports": scan.imports_of(self._scans.values()),
            "modules": carried_modules.describe(findings, node_paths.given_path(self._cell["directory"])),
            "clashes": sorted(self._clashes() - {*names, *along}),
            "is_for_its_notebook": self._cell["kind"] == "ordinary",
            **stored_code.describe(findings),
        }

    def leave_to_notebook_what_it_has(self) -> None:
        """Gathered values share nothing with the notebook's, or changing one of them would change them all."""
        cell, storages = self._cell, {name: one.findings.storages for name, one in self._scans.items()}
        pulled = {name: self.values[name] for name in (*cell["pull"], *self.header["linked"]) if name in storages}
        # `recover` can give frozen weights back to a model, and not to a tensor or a state dict that shares them.
        whole = [*cell["gather"], *(name for name in cell["pull"] if _holds_bare_tensors(self.values.get(name)))]
        own = set().union(*map(storages.__getitem__, pulled)).difference(*(storages.get(name, ()) for name in whole))
        if own and (
            lacking := borrowing.plan_way_back(self.way_back, pulled, own, cell["loans"], cell["gpus_of_pulled"])
        ):
            self.header["lacks_frozen"] = {name: frozen.digests_of(pulled[name]) for name in lacking}

    def _close_over(self, wanted: list[str]) -> dict[str, scan.Scan]:
        known = () if self.way_back.outlives_notebook else set(self._cell["notebook_names"])
        candidates = {
            name: one
            for name, one in self.values.items()
            if name in wanted or (name not in known and not name.startswith("__"))
        }
        wants = [scan.Want(name, True) for name in wanted]
        return scan.scan_with_needs(candidates, wants, reassigned=candidates.keys(), measure=self.measure)

    def _clashes(self) -> set[str]:
        needs = {name for found in self._scans.values() for name in found.findings.needs}
        if self.way_back.outlives_notebook:
            # The notebook that opens the parcel may have another value under any name, and compares them itself.
            return needs & self._scans.keys()
        reassigned = needs & set(self._cell["notebook_names"]) & set(self._cell["assigned"])
        return {name for name in reassigned if not _is_imported(self.values.get(name))}

    @property
    def size(self) -> int:
        """An estimate that counts twice what the values share."""
        return sum(one.findings.size for one in self._scans.values())

    @property
    def is_sharded(self) -> bool:
        return any(one.findings.shards for one in self._scans.values())

    def to_memory(self, progress: parcel.Progress, only_shards: bool = False) -> _core.MemoryFile:
        values, header, make_pickler, extras = self._contents(only_shards)
        return parcel.write(values, header, make_pickler, progress, extras)

    def to_disk(self, put: Callable[[Any], str], only_shards: bool = False) -> str:
        return stored_parcel.write(put, *self._contents(only_shards))

    def _contents(
        self, only_shards: bool
    ) -> tuple[dict[str, Any], dict[str, Any], Callable[..., Pickler], list[Later]]:
        findings = {name: one.findings for name, one in self._scans.items()}
        table, extras = frameworks.load("own_shards").collect(findings, self.way_back) if self.is_sharded else ({}, [])
        header = {**self.header, "shards": table, **({"wanted": [], "linked": []} if only_shards else {})}
        make_pickler = functools.partial(
            Pickler, to_notebook=True, way_back=self.way_back, scanned=list(findings.values())
        )
        return {name: self.values[name] for name in findings if not only_shards}, header, make_pickler, extras


def _is_imported(value: Any) -> bool:
    return isinstance(value, ModuleType) or (hasattr(value, "__qualname__") and value.__module__ != "__main__")


def _holds_bare_tensors(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple) or instance_of(value, "torch", "Tensor")
