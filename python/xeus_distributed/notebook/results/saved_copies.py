"""The copies of values that a run has left, wherever they are: in its folder, in memory or on another machine."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ... import _core
from ...common.cell_format import RunNotes
from ...transfer.parcel import Parcel
from ...transfer.stored_parcel import DamagedSave, StoredParcel

_PARCEL_FILE = re.compile(r"parcel\.(earlier-)?(\d+)\.(results|saved)")
_SMALL_FILE = 1 << 20
EARLIER_ATTEMPT, LAST_ATTEMPT = -1, 1 << 30
"""A parcel's file says only whether it is of the last attempt."""


@dataclass(eq=False)
class Copy:
    """What one rank handed over or saved at one moment."""

    task: int
    reason: str
    names: list[str]
    opener: Callable[[], Parcel] | None
    """None while the copy is on another machine."""
    member: int = 0
    attempt: int = 0
    round: int = 0
    step: int = 0
    seconds: float = 0
    ranks: int = 1
    is_sharded: bool = False
    is_mid_step: bool = False
    header: dict[str, Any] = field(default_factory=dict)
    """As much of the parcel's header as is known without opening it."""
    values: dict[str, Any] = field(default_factory=dict)
    """Those that have been loaded. They are kept, so that names which are recovered one by one stay linked."""
    bound: set[str] = field(default_factory=set)
    """The names whose loaded values the notebook has had, and may have changed."""

    def forget_values(self) -> None:
        self.values, self.bound = {}, set()
        vars(self).pop("parcel", None)

    @functools.cached_property
    def parcel(self) -> Parcel:
        assert self.opener is not None
        return self.opener()


def of_save(folder: _core.SaveFolder, save: _core.Save) -> Copy:
    shared = ("member", "attempt", "round", "step", "seconds", "ranks", "is_sharded", "is_mid_step")
    opener = functools.partial(StoredParcel, folder, save.index)
    return Copy(save.task, save.reason, save.names, opener, **{name: getattr(save, name) for name in shared})


def of_parcel(parcel: Parcel, task: int, attempt: int) -> Copy:
    """A parcel that only tells of a save gives a copy without an opener."""
    header = parcel.header
    return Copy(
        task,
        header.get("reason", "results"),
        header.get("wanted", []) + header.get("linked", []),
        None if "stored" in header else lambda: parcel,
        attempt=attempt,
        step=header.get("step", 0),
        ranks=header.get("ranks", 1),
        is_sharded=bool(header.get("shards")),
        is_mid_step=header.get("is_mid_step", False),
        header=header,
    )


def of_file(job: _core.Job, file: str, notes: RunNotes) -> Copy | None:
    """A large file is not read for its names, since checking it takes long."""
    if (found := _PARCEL_FILE.match(file)) is None:
        return None
    task, attempt = int(found[2]), EARLIER_ATTEMPT if found[1] else LAST_ATTEMPT

    def open_file() -> Parcel:
        try:
            return Parcel(job.load_parcel(file))
        except _core.Refusal as error:
            raise DamagedSave(str(error)) from None

    with contextlib.suppress(OSError, DamagedSave):
        if os.path.getsize(os.path.join(job.folder, file)) < _SMALL_FILE:
            return of_parcel(open_file(), task, attempt)
    reason = "results" if found[3] == "results" else "failed"
    return Copy(task, reason, notes["pull"] + notes["gather"], open_file, attempt=attempt)
