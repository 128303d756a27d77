"""Chooses what goes back with a rank's named values, and writes it all as a parcel in memory or on the disk."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from ... import _core
from ...common import notices
from ...common.cell_format import ForPacking
from ...common.kinds import instance_of
from ...node import node_paths
from ...transfer import carried_modules, parcel, paths, scan, stored_code, stored_parcel
from ...transfer.graph import Graph, module_classes, optimizer_classes, tensor_classes
from ...transfer.header import Header
from ...transfer.loans import borrowing, frozen
from ...transfer.pickler import Findings, Pickler
from ...transfer.regions import Later
from ...transfer.way_back import WayBack
from .. import frameworks
from ..training import tensors
from ..training.calls import SMALL
from ..training.variables import Variables

_NAMED_PARTS = 5


class Packing:
    """The values of one parcel, with their scans. No value may change between `choose` and the writing."""

    def __init__(self, values: Mapping[str, Any], cell: ForPacking, way_back: WayBack) -> None:
        self.values, self.way_back = dict(values), way_back
        self.header = Header()
        self.unscanned: dict[str, Any] = {}
        """Values that go last, and hold nothing that the chosen ones do not."""
        self._cell = cell
        self._scans: dict[str, scan.Scan] = {}
        self._may_lack_parts: set[int] = set()
        self.forget_scans()

    def forget_scans(self) -> None:
        """Call it after a change to `way_back`, on which the cached scans depend."""
        self._cache = scan.ScanCache(to_notebook=True, way_back=self.way_back)

    def measure(self, value: Any) -> scan.Scan:
        """Raises for a value that cannot go."""
        found = self._cache(value)
        left_out = found.findings.left_out
        if id(value) in left_out or (left_out and id(value) not in self._may_lack_parts):
            raise left_out.get(id(value), next(iter(left_out.values())))[1]
        return found

    def leave_out_process_parts(self, name: str) -> list[str]:
        """Lets a value that holds training go without its parts that cannot be pickled. Returns remarks for the user.

        A model or an optimizer may hold a live loader, a trainer or a lock, and is worth having without them.
        """
        value = self.values[name]
        # Any error means that the value cannot go whole. If it cannot go in part either, the caller meets the error.
        with contextlib.suppress(Exception):
            self.measure(value)
            return []
        holds_training = Graph({name: value}).instances((*module_classes(), *optimizer_classes()))
        if not holds_training:
            return []
        if instance_of(value, "torch.nn", "Module") and (
            attributes := frameworks.load("process_parts").leave_out(value, self.way_back)
        ):
            self.forget_scans()
            return [_remark_on_missing_parts(name, [f"{name}.{attribute}" for attribute in attributes])]
        self.way_back.leaves_out_parts = True
        self._may_lack_parts.add(id(value))
        found = self.measure(value).findings
        left_out, graph = found.left_out, Graph({name: value}, leaves=tensor_classes())
        models = [model for model in graph.instances(module_classes()) if id(model) in found.modules_and_optimizers]
        stored = self._cache([[*tensors.parameters_of(model)] for model in models]).findings
        if left_out and not (stored.storages <= found.storages or found.shards):
            # TorchScript keeps a model's weights in a part that cannot be pickled.
            self._may_lack_parts.discard(id(value))
            return []
        places = ((graph.path_to(part), type(part).__name__) for part, _ in left_out.values())
        return (
            [_remark_on_missing_parts(name, [paths.text_of(path) if path else kind for path, kind in places])]
            if left_out
            else []
        )

    def choose(self, names: list[str], linked: Iterable[str] = ()) -> None:
        """For results: the names, those of `linked` that share their tensors, and their code's helpers."""
        self._scans = self._scan_with_needs(names)
        pulled = self._storages_in(self._scans.keys() & self._cell["pull"])
        along = []
        for name in (name for name in linked if name in self.values and name not in names):
            # A linked value that no longer pickles stays behind, and the notebook then says that it has the old model.
            with contextlib.suppress(Exception):
                if pulled and not pulled.isdisjoint(self._storages_if_it_can_go(name)):
                    along.append(name)
        if along:
            self._scans = self._scan_with_needs(names + along)
        self._describe(names, along)

    def _storages_if_it_can_go(self, name: str) -> set[int]:
        for remark in self.leave_out_process_parts(name):
            notices.say(remark)
        return self.measure(self.values[name]).findings.storages

    def choose_for_save(self, names: list[str], small: list[str], variables: Variables | None) -> None:
        """A large global that some code reads is left to the notebook, unless that code is a model's."""
        self._scans = self._scan_with_needs(names + small)
        helpers = self._scans.keys() - {*names, *small} if variables is not None else set()
        too_large = {name for name in helpers if variables and variables.graph.is_larger(self.values[name], SMALL)}
        if too_large and variables is not None:
            models = {f"<{id(model)}>": model for model in variables.models}
            wants = [scan.Want(name, False) for name in models]
            too_large -= scan.scan_with_needs(self.values | models, wants, measure=self.measure).keys()
            self._scans = self._scan_with_needs(names + small, too_large)
        self._describe(names, small)
        self.header = self.header._replace(ties=self._ties_among(names + small))

    def _ties_among(self, names: list[str]) -> list[list[str]]:
        groups = {name: [name] for name in names}
        first_holders: dict[int, str] = {}
        for name in names:
            storages = self._scans[name].findings.storages
            for other in {first_holders.setdefault(storage, name) for storage in storages}:
                if groups[other] is not groups[name]:
                    smaller, larger = sorted((groups[name], groups[other]), key=len)
                    larger += smaller
                    groups.update(dict.fromkeys(smaller, larger))
        return list({id(group): group for group in groups.values() if len(group) > 1}.values())

    def _storages_in(self, names: Iterable[str]) -> set[int]:
        return set().union(*(self._scans[name].findings.storages for name in names))

    def _describe(self, names: list[str], along: list[str]) -> None:
        header = self.header._replace(
            wanted=list(names),
            linked=list(along),
            imports=scan.imports_of(self._scans.values()),
            modules=carried_modules.describe(self.findings(), node_paths.given_path(self._cell["directory"])),
            clashes=sorted(self._clashes() - {*names, *along}),
            is_for_its_notebook=self._cell["kind"] == "ordinary",
        )
        self.header = stored_code.describe(header, self.findings())

    def findings(self) -> list[Findings]:
        return [found.findings for found in self._scans.values()]

    def chosen(self) -> dict[str, Any]:
        return {name: self.values[name] for name in self._scans}

    def leave_to_notebook_what_it_has(self) -> None:
        """Gathered values share nothing with the notebook's, or changing one of them would change them all."""
        cell, storages = self._cell, {name: found.findings.storages for name, found in self._scans.items()}
        pulled = {name: self.values[name] for name in (*cell["pull"], *self.header.linked) if name in storages}
        # `recover` can give frozen weights back to a model, and not to a tensor or a state dict that shares them.
        whole = [*cell["gather"], *(name for name in cell["pull"] if _holds_bare_tensors(self.values.get(name)))]
        own = set().union(*map(storages.__getitem__, pulled)).difference(*(storages.get(name, ()) for name in whole))
        if own and (
            lacking := borrowing.plan_way_back(self.way_back, pulled, own, cell["loans"], cell["gpus_of_pulled"])
        ):
            self.header = self.header._replace(lacks_frozen={name: frozen.digests_of(pulled[name]) for name in lacking})

    def _scan_with_needs(self, wanted: list[str], left_out: Iterable[str] = ()) -> dict[str, scan.Scan]:
        known = set(left_out if self.way_back.outlives_notebook else self._cell["notebook_names"])
        wanted_names = set(wanted)
        candidates = {
            name: value
            for name, value in self.values.items()
            if name in wanted_names or (name not in known and not str(name).startswith("__"))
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
        return sum(found.findings.size for found in self._scans.values())

    def exact_size(self) -> int:
        return scan.scan(self.chosen(), to_notebook=True, way_back=self.way_back).findings.size

    @property
    def is_sharded(self) -> bool:
        return any(found.findings.shards for found in self._scans.values())

    def to_memory(self, entry: _core.Entry, progress: parcel.Progress, only_shards: bool = False) -> _core.MemoryFile:
        entry.place, entry.index = _core.Place.MEMORY, ""
        values, header, make_pickler, extras = self._contents(only_shards)
        return parcel.write(values, header._replace(entry=entry.text()), make_pickler, progress, extras)

    def to_disk(self, put: Callable[[Any], str], only_shards: bool = False) -> str:
        return stored_parcel.write(put, *self._contents(only_shards))

    def _contents(self, only_shards: bool) -> tuple[dict[str, Any], Header, Callable[..., Pickler], list[Later]]:
        findings = {name: found.findings for name, found in self._scans.items()}
        table, extras = frameworks.load("own_shards").collect(findings, self.way_back) if self.is_sharded else ({}, [])
        header = self.header._replace(shards=table)
        make_pickler = functools.partial(Pickler, to_notebook=True, way_back=self.way_back, scanned=self.findings())
        if only_shards:
            return {}, header._replace(wanted=[], linked=[]), make_pickler, extras
        return self.chosen() | self.unscanned, header, make_pickler, extras


def _remark_on_missing_parts(name: str, parts: list[str]) -> str:
    parts = list(dict.fromkeys(parts))
    listed = notices.quoted(parts[:_NAMED_PARTS]) + (", …" if len(parts) > _NAMED_PARTS else "")
    return f"`{name}` comes back without {listed}, which cannot leave the rank's process"


def _is_imported(value: Any) -> bool:
    return isinstance(value, ModuleType) or (hasattr(value, "__qualname__") and value.__module__ != "__main__")


def _holds_bare_tensors(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple) or instance_of(value, "torch", "Tensor")
