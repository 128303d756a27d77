"""Takes over the batches that an earlier map had finished, for each item that is unchanged."""

from __future__ import annotations

import array
import collections
import contextlib
import itertools
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .. import _core
from ..transfer import fingerprints, scan
from . import records, rows
from .items import UNKNOWN
from .journal import Facts, Journal
from .team import Team

_TAKEN = "taken"


def digest_of(function: Any) -> str:
    """Covers the cell's variables that the function reads. If those cannot be read, it matches no other digest."""
    values = {**vars(sys.modules["__main__"]), "<function>": function}
    try:
        names = scan.scan_with_needs(values, [scan.Want("<function>", True)], reassigned=values.keys())
    except scan.TransferError:
        return os.urandom(16).hex()
    found = fingerprints.of({name: values[name] for name in sorted(names)}, samples_weights=True)
    return (found.contents + found.weights).hex()


def find(team: Team, key: str, occurrence: int, only_own_run: bool, function: str) -> Path | None:
    """The latest map that was called as this one is. A finished one counts only where it cannot be another call's.

    An earlier attempt's map counts only if its `function` was the same, since a restart may have come to another model.
    """
    own_run, found = None, []
    with contextlib.suppress(OSError, _core.Refusal):
        own_run = Path(team.run_folder()) if team.attempt else None
    for folder in (one for store in team.stores() for one in Path(store).glob(f"*/maps/{key}.{occurrence}.*")):
        with contextlib.suppress(OSError):
            is_own = folder.parents[1].resolve() == own_run
            if is_own and (folder / "function").read_text() != function:
                continue
            is_one_of_several = occurrence > 0 or any(folder.parent.glob(f"{key}.1.*"))
            may_be_another = is_one_of_several and (folder / "finished").exists()
            if times := [one.stat().st_mtime_ns for one in folder.glob("*.batches") if one.stat().st_size]:
                found += [(is_own, max(times), folder)] if is_own or not (only_own_run or may_be_another) else []
    return max(found)[2] if found else None


def take_over(folder: Path, digests: array.array[int], journal: Journal) -> tuple[bytearray, bool]:
    """Copies what can be used. Returns a 1 for each item that has its result, and whether the earlier map is spent.

    A map is spent if all that it has left is for items that have been corrected since. Kept, it would give a later
    resume the results of an older function.
    """
    has_result, left = bytearray(len(digests)), 0
    places = collections.defaultdict(list)
    for position in reversed(range(len(digests))):
        places[digests[position]].append(position)
    places.pop(UNKNOWN, None)
    for record in _good_records(folder):
        try:
            value = record.load()
        except Exception:
            left += len(digests)
            continue
        olds = array.array("Q", Facts(*record.facts).digests)
        matches = [(offset, places[one].pop()) for offset, one in enumerate(olds) if places.get(one)]
        left += len(olds) - len(matches)
        for _, group in itertools.groupby(enumerate(matches), lambda one: (one[1][0] - one[0], one[1][1] - one[0])):
            run = [match for _, match in group]
            (offset, start), stop = run[0], run[0][1] + len(run)
            facts = start, stop, digests[start:stop].tobytes(), False
            journal.add(records.encode(facts, rows.cut(value, offset, offset + len(run))), _TAKEN)
            has_result[start:stop] = b"\1" * len(run)
    # Until now, the next resume would have gone back to the earlier map.
    journal.rename(_TAKEN, f"{_TAKEN}.batches")
    return has_result, left <= min(has_result.count(0), has_result.count(1))


def _good_records(folder: Path) -> Iterator[records.Record]:
    found = []
    for path in folder.glob("*.batches"):
        with contextlib.suppress(OSError, _core.Refusal):
            found += [one for one in records.read(os.fspath(path), checks=True) if not Facts(*one.facts).has_failed]
    return iter(sorted(found, key=lambda one: one.facts[0]))


def name_of(folder: Path) -> str:
    """The same for the copies of one map on all its nodes."""
    return f"{folder.parents[1].name}/maps/{folder.name.rpartition('.')[0]}"


def drop(team: Team, name: str) -> None:
    for store in team.stores():
        with contextlib.suppress(OSError):
            for folder in Path(store, name).parent.glob(f"{Path(name).name}.*"):
                shutil.rmtree(folder, ignore_errors=True)
