"""Saves what a failure, a Stop, a forgotten `pull=` or a replacement would otherwise cost."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from ... import _core
from ...common import notices, place
from ...common.cell_format import Description
from ...transfer import parcel
from ...transfer.way_back import WayBack
from .. import frameworks, gpu_work, link, messages
from ..training.step_clock import StepClock
from ..training.trained import Thing, Trained
from . import expressions, pausing, savable
from .packing import Packing
from .run_folder import RunFolder

LONG_CELL = 10
"""The seconds from which a cell that succeeds saves what it trained."""


class Saver:
    def __init__(self, order: messages.RunCell, cell: Description, clock: StepClock, trained: Trained) -> None:
        self._number, self._cell, self._clock, self._trained = order.cell, cell, clock, trained
        self.folder = None if cell["run"] is None else RunFolder(order, cell["run"])
        self._began_at = time.monotonic()
        self._saved_at_step: int | None = None
        self._saved_at = self._began_at
        self._last_save_took = 0.0
        self._told_at = 0.0
        self._committing: threading.Thread | None = None
        self._promise: _core.SaveWriter | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began_at

    def _asked(self, values: Mapping[str, Any]) -> list[str]:
        return [name for name in self._cell["pull"] + self._cell["gather"] if name in values]

    def has_work(self) -> bool:
        return bool(self._cell["pull"] or self._cell["gather"] or self._trained.has_unsaved(None))

    def promise(self) -> None:
        """Makes a `recover` in some other kernel wait, from now until this process ends."""
        with contextlib.suppress(_core.Refusal):
            self._promise = self.folder.new_writer() if self.has_work() and self.folder is not None else None

    def save_cut_short(self, values: Mapping[str, Any], is_last_chance: bool = False) -> None:
        """Once for each step, from whichever thread comes first. A group's last chance covers its earlier cells."""
        with pausing.only_save():
            if self._saved_at_step != self._clock.count:
                self._saved_at_step = self._clock.count
                things = self._trained.things(None if is_last_chance else self._number)
                values = expressions.with_attributes(self._cell, values)
                self._save(values, self._asked(values), things, "failed")
            link.send(messages.Saved(self._number))

    def save_while_it_runs(self, values: Mapping[str, Any]) -> None:
        with pausing.main_thread_paused(self._clock, self._still_working):
            self.save_cut_short(values, is_last_chance=True)

    def save_unpulled(self, values: Mapping[str, Any], was_stopped: bool) -> None:
        """For a cell that has succeeded."""
        packing = Packing(values, self._cell, WayBack())
        for name in self._asked(values):
            with contextlib.suppress(Exception), notices.sent_to(id):
                packing.leave_out_process_parts(name)
                self._trained.note_pulled(packing.measure(values[name]).findings.storages)
        if not (things := self._trained.things(self._number)):
            return
        if was_stopped or self.seconds >= LONG_CELL:
            self.save_and_go_on(values, things)
        elif self._cell["group"] is None and not self._cell["is_call"]:
            models = notices.quoted([one.path for one in things.values() if one.kind == "model"] or things)
            link.notice(
                f"the cell trained {models} and did not pull it. It took under {LONG_CELL} s, so nothing was saved"
            )

    def save_before_release(self, values: Mapping[str, Any]) -> None:
        """For a model that only a function's variable held. Such saves take at most a fiftieth of the run."""
        if time.monotonic() - self._saved_at >= max(LONG_CELL, 50 * self._last_save_took):
            self.save_and_go_on(values, self._trained.things(self._number))

    def save_and_go_on(self, values: Mapping[str, Any], things: dict[str, Thing]) -> None:
        with pausing.only_save():
            self._save(values, [], things, "finished")
            link.send(messages.Saved(self._number))

    def save_replaced(self, values: Mapping[str, Any], names: list[str]) -> None:
        self._save(values, names, {}, "replaced")
        link.send(messages.Saved(self._number))

    def hand_over_profile(self, trace: bytes) -> None:
        link.hand_over(self._number, parcel.write({"trace": trace}, {"reason": "profile"}), is_save=True)

    def _save(self, values: Mapping[str, Any], names: list[str], things: dict[str, Thing], reason: str) -> None:
        if not (names or things):
            return
        began_at, self._told_at = time.monotonic(), 0.0
        self._still_working()
        try:
            with gpu_work.beside_queued_work(_wait_for_gpu(), self._still_working):
                packing = savable.prepare(values, names, things, self._cell, self._still_working)
                packing.header["reason"] = reason
                try:
                    commit = self._write(packing, self._record(packing, reason), self._still_working)
                    commit()
                except _core.Refusal as error:
                    self._keep_in_memory(packing, str(error))
            if things:
                self._trained.note_saved(self._number, things)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            link.notice(f"rank {place.rank} could not save {notices.quoted([*names, *things])} ({cause})")
        self._saved_at = time.monotonic()
        self._last_save_took = self._saved_at - began_at

    def _record(self, packing: Packing, reason: str) -> _core.Save:
        if self.folder is None:
            raise _core.Refusal("this cell has no store")
        save = self.folder.new_save(reason, self.seconds)
        save.names = packing.header["wanted"] + packing.header["linked"]
        save.is_asked = reason == "replaced" or not set(save.names).isdisjoint(
            self._cell["pull"] + self._cell["gather"]
        )
        save.step = self._clock.count if reason != "replaced" else 0
        save.is_sharded, save.is_mid_step = packing.is_sharded, self._clock.has_half_step()
        return save

    def _write(self, packing: Packing, save: _core.Save, still_working: Callable[[], None]) -> Callable[[], None]:
        """Copies the values out. Returns what makes the save last, for which they may change again."""
        assert self.folder is not None
        folder, writer, header = self.folder, self.folder.new_writer(), packing.header

        def put(data: Any) -> str:
            with pausing.needing_no_lock():
                still_working()
                return writer.put(data, still_working)

        def commit() -> None:
            with contextlib.closing(writer), pausing.needing_no_lock():
                file = writer.commit(save, still_working)
            if not save.round:
                folder.announce(save, file, header)
            with contextlib.suppress(_core.Refusal), pausing.needing_no_lock():
                folder.drop_short_attempts()
                folder.keep_within_budget()

        try:
            save.index = packing.to_disk(put)
        except BaseException as error:
            writer.close()
            if not isinstance(error, _core.Refusal) or not savable.drop_frozen(packing):
                raise
            return self._write(packing, save, still_working)
        return commit

    def _keep_in_memory(self, packing: Packing, why: str) -> None:
        """Leaves out what does not fit there either, the largest first."""
        link.notice(f"the store takes no save ({why}), so it is kept in memory until the kernel or job ends")
        packing.way_back.drops_frozen = False
        packing.header.pop("lacks_frozen", None)
        packing.forget_scans()
        packing.header |= {
            "step": self._clock.count,
            "ranks": place.world_size,
            "is_mid_step": self._clock.has_half_step(),
        }
        names, along = packing.header["wanted"], packing.header["linked"]
        while True:
            packing.choose(names, companions=along)
            try:
                return link.hand_over(self._number, packing.to_memory(lambda *_: self._still_working()), is_save=True)
            except (_core.Refusal, MemoryError) as error:
                if along:
                    along = []
                    continue
                largest = max(names, key=lambda name: packing.measure(packing.values[name]).findings.size)
                packing.header["problems"][largest] = f"it does not fit in memory: {error}"
                names = [name for name in names if name != largest]

    def autosave(self, values: Mapping[str, Any], number: int) -> None:
        """On the main thread, between two steps. The training goes on while the disk catches up."""
        began_at, step = time.monotonic(), self._clock.count

        def report(saved_step: int, pause: float) -> None:
            link.send(messages.Autosaved(self._number, number, saved_step, int(1000 * pause)))

        def fail(error: Exception, pause: float) -> None:
            link.notice(f"an autosave failed, and the one before it stays ({error})")
            report(-1, pause)

        def finish(commit: Callable[[], None], is_sharded: bool, pause: float) -> None:
            try:
                commit()
                # Shards are of use only together, so the supervisor says when earlier ones can go.
                if not is_sharded:
                    self.drop_autosaves(number)
                report(step, pause)
            except _core.Refusal as error:
                fail(error, pause)

        values = expressions.with_attributes(self._cell, values)
        names, things = self._asked(values), self._trained.things(self._number)
        if not (names or things):
            return report(-1, 0)
        try:
            self.wait()
            packing = savable.prepare(values, names, things, self._cell, lambda: None)
            save = self._record(packing, "autosave")
            save.round = number
            commit = self._write(packing, save, lambda: None)
        except Exception as error:
            return fail(error, time.monotonic() - began_at)
        self._committing = threading.Thread(
            target=finish, args=(commit, save.is_sharded, time.monotonic() - began_at), daemon=True
        )
        self._committing.start()

    def drop_autosaves(self, before_round: int) -> None:
        with contextlib.suppress(_core.Refusal):
            if self.folder is not None:
                self.folder.drop_autosaves(before_round)

    def check_room(self, optimizer: Any) -> None:
        """At the first step, when there is still time to choose another store."""
        size = frameworks.load("trained_parts").bytes_to_save(optimizer)
        space = self.folder.free_space() if self.folder is not None and place.local_rank == 0 else None
        if space is not None and size > space[1]:
            link.notice(
                f"what is being trained takes {_core.format_bytes(size)}, and will not fit in {space[0]}, which has "
                f"{_core.format_bytes(space[1])} free. It cannot be autosaved; store= names another folder"
            )

    def wait(self) -> None:
        """Until every save that another thread has begun is complete."""
        if self._committing is not None:
            self._committing.join()
        with pausing.only_save():
            pass

    def _still_working(self) -> None:
        if (now := time.monotonic()) > self._told_at + 0.5:
            self._told_at = now
            link.send(messages.Saving(self._number))


def _wait_for_gpu() -> float:
    """With NCCL no step is queued behind other work, so little is left of one. Without, the queue may hold many."""
    collectives = frameworks.loaded_collectives()
    return 2 if collectives is not None and collectives.are_queued() else 30
