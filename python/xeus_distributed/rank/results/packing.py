"""Packs a rank's values for the notebook: all of a cell's results, or as many as can be saved."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ... import _core
from ...common import notices
from ...common.cell_format import Description
from ...node import node_paths
from ...transfer import carried_modules, parcel, scan, stored_code
from ...transfer.pickler import Pickler
from ...transfer.progress import ProgressLine
from .. import messages


def pack_for(order: messages.RunCell, cell: Description, values: Mapping[str, Any]) -> _core.MemoryFile | None:
    """Packs the names that the supervisor says this rank owes, if there are any."""
    if not (names := (cell["gather"] if order.owes_gathered else []) + (cell["pull"] if order.owes_pulled else [])):
        return None
    with contextlib.closing(ProgressLine("bringing back", lambda text: sys.stderr.write(f"\r{text or ' '}\r"))) as line:
        return _pack(values, names, cell, line)


def _pack(
    values: Mapping[str, Any], names: list[str], cell: Description, progress: parcel.Progress
) -> _core.MemoryFile:
    for name in names:
        if name not in values:
            close = _core.nearest(name, [other for other in values if not other.startswith("__")])
            raise scan.TransferError(
                f"cannot bring back `{name}`: this rank has no such name (the nearest is `{close}`)"
            )
    try:
        return _write(values, names, cell, {}, progress, _scan_cache(cell))
    except scan.TransferError as error:
        raise scan.TransferError(f"cannot bring back {error}") from None
    except _core.Refusal as error:
        raise scan.TransferError(f"cannot bring back {notices.quoted(names)}: {error}") from None


def save(
    values: Mapping[str, Any], names: list[str], cell: Description, reason: str, progress: parcel.Progress
) -> _core.MemoryFile:
    """Packs a save, and leaves out what cannot be pickled or does not fit. The parcel's header says why."""
    values, sizes, problems, state_dicts = dict(values), {}, {}, []
    measure = _scan_cache(cell)
    for name in names:
        try:
            sizes[name] = measure(values[name]).findings.size
        except Exception as error:
            problems[name] = f"{type(error).__name__}: {error}"
            with contextlib.suppress(Exception):
                weights = values[name].state_dict()
                sizes[name], values[name] = measure(weights).findings.size, weights
                state_dicts.append(name)
                del problems[name]
        progress(0, 0)
    header = {"reason": reason, "problems": problems, "state_dicts": state_dicts}
    while True:
        try:
            return _write(values, list(sizes), cell, header, progress, measure)
        except (_core.Refusal, MemoryError) as error:
            if cell["linked"]:
                cell = {**cell, "linked": []}
                continue
            largest = max(sizes, key=sizes.__getitem__)
            problems[largest] = f"it does not fit in memory: {error}"
            del sizes[largest]


def _write(
    values: Mapping[str, Any],
    names: list[str],
    cell: Description,
    header: dict[str, Any],
    progress: parcel.Progress,
    measure: scan.ScanCache,
) -> _core.MemoryFile:
    """Packs the named values, the values that share their tensors, and the cell's helpers that their code needs."""
    notebook_names = set(cell["notebook_names"])
    helpers = {name: one for name, one in values.items() if name not in notebook_names and not name.startswith("__")}

    def close_over(wanted: list[str]) -> dict[str, scan.Scan]:
        candidates = {name: one for name, one in values.items() if name in wanted or name in helpers}
        wants = [scan.Want(name, True) for name in wanted]
        return scan.scan_with_needs(candidates, wants, reassigned=candidates.keys(), measure=measure)

    scans = close_over(names)
    pulled = {storage for name in scans.keys() & cell["pull"] for storage in scans[name].findings.storages}
    linked = []
    for name in (name for name in cell["linked"] if name in values and name not in names):
        with contextlib.suppress(Exception):
            linked += [name] if pulled & measure(values[name]).findings.storages else []
    if linked:
        scans = close_over(names + linked)
    needs = {name for found in scans.values() for name in found.findings.needs}
    if _outlives_notebook(cell):
        # The notebook that opens a job's results may have another value under any name, and compares them itself.
        clashes = needs & scans.keys()
    else:
        clashes = {
            name for name in needs & notebook_names & set(cell["assigned"]) if not _is_imported(values.get(name))
        }
    header = {
        **header,
        "wanted": names,
        "linked": linked,
        "imports": scan.imports_of(scans.values()),
        "modules": carried_modules.describe(
            (one.findings for one in scans.values()), node_paths.given_path(cell["directory"])
        ),
        "clashes": sorted(clashes - {*names, *linked}),
    }
    if _outlives_notebook(cell):
        header |= stored_code.describe(one.findings for one in scans.values())
    make_pickler = functools.partial(
        Pickler,
        to_notebook=True,
        outlives_notebook=_outlives_notebook(cell),
        scanned=[one.findings for one in scans.values()],
    )
    return parcel.write({name: values[name] for name in scans}, header, make_pickler, progress)


def _outlives_notebook(cell: Description) -> bool:
    return cell["kind"] != "ordinary"


def _scan_cache(cell: Description) -> scan.ScanCache:
    return scan.ScanCache(to_notebook=True, outlives_notebook=_outlives_notebook(cell))


def _is_imported(value: Any) -> bool:
    return isinstance(value, ModuleType) or (hasattr(value, "__qualname__") and value.__module__ != "__main__")
