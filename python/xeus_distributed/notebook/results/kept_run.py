"""One run as `%distributed recover` sees it: its copies, and which of them are the best for each name."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from ... import _core
from ...common.cell_format import RunNotes
from ...common.stores import unfetched_nodes
from . import saved_copies
from .saved_copies import LAST_ATTEMPT, Copy


def notes_of(job: _core.Job) -> RunNotes:
    """A job of the first format has only its options."""
    stored = json.loads(job.notes() or "{}")
    if "run" in stored:
        return stored["run"]
    options = job.options()
    return {
        "id": job.name,
        "folder": "",
        "label": "",
        "options": {},
        "inputs": {},
        "gather": options.gather,
        "pull": options.pull,
        "trials": len(job.tasks()) if options.each else 0,
    }


class KeptRun:
    def __init__(self, notes: RunNotes, job: _core.Job | None, label: str = "") -> None:
        self.notes, self.job = notes, job
        self.label = label or (f"the {'job' if job.is_background() else 'run'} '{job.name}'" if job else "")
        self.in_memory: list[Copy] = []
        self.bound: dict[str, Any] = {}
        """What this kernel has bound of the run's results."""
        self.bound_tasks: set[int] = set()
        self.task_count = notes["trials"]
        self.last_attempt = 0
        self.discarded: set[str] = set()
        self.recovered: set[str] = set(job.words_in("recovered") if job else ())
        self.damage: list[str] = []
        self._on_disk: dict[str, Copy | None] = {}

    def copies(self) -> list[Copy]:
        """All that there are now, apart from the results that this kernel has bound."""
        copies = [*self.in_memory, *self._read_folder()]
        last = max((one.attempt for one in copies if one.attempt != LAST_ATTEMPT), default=0)
        for one in copies:
            one.attempt = max(last, 0) if one.attempt == LAST_ATTEMPT else one.attempt
        here = {(one.task, one.reason) for one in copies if one.opener is not None}
        return [
            one
            for one in copies
            if one.reason != "profile" and (one.opener is not None or (one.task, one.reason) not in here)
            if not (one.reason == "results" and one.task in self.bound_tasks)
        ]

    def _read_folder(self) -> list[Copy]:
        if self.job is None or self.job.was_deleted():
            return []
        folder, known = _core.SaveFolder(self.job), self._on_disk
        saves = folder.list()
        self.damage = [one.damage for one in saves if one.damage]
        self._on_disk = {
            one.file: known.get(one.file) or saved_copies.of_save(folder, one) for one in saves if not one.damage
        }
        self._on_disk |= {
            one: known.get(one) or saved_copies.of_file(self.job, one, self.notes) for one in self.job.parcels()
        }
        return [one for one in self._on_disk.values() if one is not None]

    def names(self, with_autosaves: bool = False) -> list[str]:
        """What can be recovered. The autosaves of a run that succeeded count only if they are asked for."""
        copies = self.copies()
        if (
            not with_autosaves
            and any(one.round for one in copies)
            and self.job is not None
            and self.job.state() == "done"
        ):
            copies = [one for one in copies if not one.round]
        ordered = sorted(copies, key=_preference)
        return [
            name for name in dict.fromkeys(name for one in ordered for name in one.names) if name not in self.discarded
        ]

    def attempts(self, name: str) -> list[tuple[int, float]]:
        """Those that have the name, each with how long it had run. One that finished it comes first, then the last."""
        seconds: dict[int, float] = {}
        copies = [one for one in self.copies() if name in one.names]
        for one in copies:
            seconds[one.attempt] = max(one.seconds, seconds.get(one.attempt, 0))
        finished = {one.attempt for one in copies if one.reason == "results" and not self.is_list(name)}
        return sorted(seconds.items(), key=lambda one: (one[0] in finished, one[0]), reverse=True)

    def is_list(self, name: str) -> bool:
        return name in self.notes["gather"] or self.notes["trials"] > 0

    def choices(self, name: str, attempt: int, task: int | None) -> Iterator[tuple[Copy, list[Copy]]]:
        """The copies that have the name, the best first. A sharded one comes with the other ranks' of its step."""
        copies = sorted((one for one in self.copies() if one.attempt == attempt and one.opener), key=_preference)
        mixed = []
        for copy in (one for one in copies if name in one.names and task in (None, one.task)):
            peers = [one for one in copies if one is not copy and one.is_sharded and self._trains_with(one, copy)]
            in_step = [one for one in peers if one.step == copy.step and not one.is_mid_step]
            if not copy.is_sharded or len({(one.task, one.member) for one in (copy, *in_step)}) >= copy.ranks:
                yield copy, in_step if copy.is_sharded else []
            else:
                mixed.append((copy, [*in_step, *(one for one in peers if one not in in_step and not one.round)]))
        yield from mixed

    def _trains_with(self, one: Copy, other: Copy) -> bool:
        return not self.notes["trials"] or one.task == other.task

    def lacks_anything(self, names: list[str]) -> bool:
        """Whether another machine may have a save that is needed for those names, or for any."""
        copies = self.copies()
        told_of = [one for one in copies if one.opener is None and (not names or set(names) & set(one.names))]
        whole = [one for one in copies if one.opener and one.names and not (one.round or one.is_mid_step)]
        if not whole:
            return bool(told_of) or (self.job is not None and self.job.state() != "done")
        if any(one.is_sharded or any(map(self.is_list, one.names)) for one in whole):
            return len({(one.task, one.member) for one in whole}) < (self.notes["trials"] or 1) * max(
                one.ranks for one in whole
            ) or bool(told_of)
        return not {name for one in told_of for name in one.names} <= {name for one in whole for name in one.names}

    def unload(self, names: list[str]) -> None:
        """Makes the next load of those names give what was saved, whatever the notebook has done to an earlier one."""
        copies = self.copies()
        for copy in (one for one in copies if one.bound.intersection(names)):
            # A companion, such as an optimizer, is of no use apart from the model that was loaded with it.
            if copy.bound.intersection(names).difference(copy.parcel.header["linked"]):
                copy.forget_values()
                # Large values are views of a parcel in memory, and change it. Its file is as it was.
                place = copy.task, copy.reason
                if any(one.opener and (one.task, one.reason) == place for one in copies if one not in self.in_memory):
                    self.in_memory = [one for one in self.in_memory if one is not copy]

    def free_memory(self) -> None:
        for copy in (*self.in_memory, *self._on_disk.values()):
            if copy is not None:
                copy.values = {}
        self._on_disk = {}
        self.bound = self.bound if self.notes["trials"] else {}

    def note_recovered(self, names: list[str]) -> None:
        if self.job is not None:
            for name in set(names) - self.recovered:
                self.job.add_word("recovered", name)
        self.recovered.update(names)
        self.mark_if_collected()

    def mark_if_collected(self) -> None:
        """From then on the run may be dropped for room."""
        with contextlib.suppress(_core.Refusal):
            if self.job is not None and not self.job.is_running() and self.recovered.issuperset(self.names()):
                is_all_here = not self.unfetched_nodes() or bool(self.recovered or self.bound)
                if is_all_here and not self.damage and not self.discarded:
                    self.job.mark_collected()

    def unfetched_nodes(self) -> list[str]:
        return unfetched_nodes(self.job) if self.job else []


def _preference(copy: Copy) -> tuple[bool, bool, int, int, int, int]:
    return copy.is_mid_step, bool(copy.round), -copy.round, copy.task, copy.member, -copy.step
