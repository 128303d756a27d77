"""Saves what a failure, a Stop, a forgotten `pull=` or a replacement would otherwise cost."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ... import _core
from ...common import notices, place
from ...common.cell_format import Description
from ...transfer import parcel
from ...transfer.frameworks import launchers_among
from ...transfer.header import Header
from ...transfer.scan import TransferError
from .. import frameworks, gpu_work, link, messages
from ..frameworks import queued_updates
from ..training import deadlines, tensors
from ..training.step_clock import StepClock
from ..training.trained import Trained
from ..training.variables import Variables
from . import expressions, pausing, storing
from .run_folder import RunFolder, new_entry
from .savable import Savable

LONG_CELL = 10
"""The seconds from which a cell that succeeds saves what it trained."""


class Saver:
    """Decides when one cell's rank saves, and under which kind of entry. Any thread may ask it to."""

    def __init__(self, order: messages.RunCell, cell: Description, clock: StepClock, trained: Trained) -> None:
        self._order, self._number, self._cell, self._clock, self._trained = order, order.cell, cell, clock, trained
        self.folder = None if cell["run"] is None else RunFolder(cell["run"], order.source.decode(), order.trial)
        self.unsaved_names: list[str] = []
        """What the cell trained too briefly to save it, and did not pull."""
        self.trained_names: list[str] = []
        self._began_at = self._saved_at = time.monotonic()
        self._saved_at_step: int | None = None
        self._last_save_took = 0.0
        self._told_at, self._is_step_stuck = 0.0, False
        self._committing: threading.Thread | None = None
        self._promise: _core.SaveWriter | None = None

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began_at

    def new_entry(self, kind: _core.Kind) -> _core.Entry:
        entry = new_entry(kind, self._order.trial)
        entry.milliseconds = round(1000 * self.seconds)
        if kind != _core.Kind.REPLACED:
            entry.step = self._clock.count + self._clock.skipped if self._clock.count else 0
            entry.is_mid_step = self._clock.has_half_step()
        return entry

    def _asked(self, values: Mapping[str, Any]) -> list[str]:
        return [name for name in self._cell["pull"] + self._cell["gather"] if name in values]

    def has_work(self) -> bool:
        return bool(self._cell["pull"] or self._cell["gather"] or self._trained.is_unsaved or self._trained.has_stepped)

    def promise(self) -> None:
        """Makes a `recover` in some other kernel wait, from now until this process ends."""
        with contextlib.suppress(_core.Refusal):
            self._promise = self.folder.new_writer() if self.has_work() and self.folder is not None else None

    def save_last(self, values: Mapping[str, Any], kind: _core.Kind, is_last_chance: bool = False) -> None:
        """Saves at most once for each step, on whichever thread comes first.

        With `is_last_chance` the save also covers what a group's earlier cells have trained.
        """
        with pausing.only_save():
            if self._saved_at_step != self._clock.count:
                self._saved_at_step = self._clock.count
                with_training = self._trained.has_stepped or (is_last_chance and self._trained.is_unsaved)
                values = expressions.with_attributes(self._cell, values)
                self._save(lambda: self._gather(values, with_training), kind)
            link.send(messages.Saved(self._number))

    def save_while_it_runs(self, values: Mapping[str, Any], kind: _core.Kind) -> None:
        with pausing.main_thread_paused(self._clock, self._still_working):
            self.save_last(values, kind, is_last_chance=True)

    def save_unpulled(self, values: Mapping[str, Any], was_stopped: bool) -> None:
        """For a cell that has succeeded. A group's time counts from its last save."""
        trained = self._trained
        if trained.has_stepped:
            trained.unsaved_seconds += self.seconds
        with pausing.only_save(), notices.discarded():
            savable = self._gather(values, with_training=True, is_silent=True)
            savable.note_changes()
            self.trained_names = savable.names
            pulled = savable.storages_in(self._asked(values))
            trained.stepped.note_safe(pulled)
            lacking = savable.holding(trained.stepped.unsaved(), pulled)
        if not lacking:
            trained.note_saved()
        elif was_stopped or trained.unsaved_seconds >= LONG_CELL:
            savable.unpulled = lacking
            with pausing.only_save():
                self._saved_at_step = self._clock.count
                self._save(lambda: savable, _core.Kind.UNPULLED)
                link.send(messages.Saved(self._number))
        elif self._cell["group"] is None and not self._cell["is_call"]:
            self.unsaved_names = savable.without_optimizers(lacking)

    def digest_if_worth_saving(self, was_stopped: bool) -> str:
        """A digest of the weights, or an empty text if the training is not worth a save.

        The supervisor has this rank save its copy of the pulled names if the digest differs from the pulled copy's.
        """
        is_worth_it = self._trained.has_stepped and (was_stopped or self.seconds >= LONG_CELL)
        return self._trained.stepped.digests_of_weights()[1] if is_worth_it and self._cell["pull"] else ""

    def save_before_release(self, values: Mapping[str, Any]) -> None:
        """For a model that only a function's variable held. Such saves take at most a fiftieth of the run."""
        is_due = time.monotonic() - self._saved_at >= max(LONG_CELL, 50 * self._last_save_took)
        if is_due and self._trained.would_lose_weights():
            with pausing.only_save():
                values = expressions.with_attributes(self._cell, values)
                self._save(lambda: self._gather(values, with_training=True, prefers_ended=True), _core.Kind.RELEASED)
                link.send(messages.Saved(self._number))

    def save_before_exit(self, values: Mapping[str, Any]) -> None:
        with pausing.only_save():
            self._save(lambda: self._gather(values, with_training=True), _core.Kind.UNPULLED)

    def save_replaced(self, values: Mapping[str, Any], names: list[str]) -> None:
        def gather() -> Savable:
            savable = Savable(values, names, self._cell, self._order.source.decode(), self._still_working)
            savable.add_asked()
            return savable

        self._save(gather, _core.Kind.REPLACED)
        link.send(messages.Saved(self._number))

    def hand_over_profile(self, trace: bytes) -> None:
        entry = new_entry(_core.Kind.PROFILE, self._order.trial)
        entry.place = _core.Place.MEMORY
        link.hand_over(self._number, parcel.write({"trace": trace}, Header(entry=entry.text())), entry)

    def _gather(
        self, values: Mapping[str, Any], with_training: bool, prefers_ended: bool = False, is_silent: bool = False
    ) -> Savable:
        """With `is_silent` the supervisor hears of no save, and the cell shows none."""
        still_working = (lambda: None) if is_silent else self._still_working
        savable = Savable(values, self._asked(values), self._cell, self._order.source.decode(), still_working)
        if with_training:
            savable.add_training(self._trained, prefers_ended)
        else:
            savable.add_asked()
        return savable

    def _save(self, gather: Callable[[], Savable], kind: _core.Kind) -> None:
        began_at, self._told_at = time.monotonic(), 0.0
        self._still_working()
        try:
            with self._beside_queued_work(self._still_working):
                savable, entry = gather(), self.new_entry(kind)
                self._complete(savable, entry)
                if entry.names or entry.remarks:
                    storing.anywhere(savable, entry, self.folder, self._number, self._still_working)
            if savable.has_training:
                self._trained.note_saved()
        except Exception as error:
            link.notice(f"rank {place.rank} could not save its work ({type(error).__name__}: {error})")
        self._saved_at = time.monotonic()
        self._last_save_took = self._saved_at - began_at

    @contextlib.contextmanager
    def _beside_queued_work(self, still_working: Callable[[], None]) -> Iterator[None]:
        """With NCCL at most two steps are queued, and a lost peer holds them for ever. Without, there may be many."""
        collectives = frameworks.loaded_collectives()
        seconds = 2 + self._clock.longest_step * 2 if collectives is not None and collectives.are_queued() else 30
        with gpu_work.beside_queued_work(seconds, still_working), queued_updates.taken_back() as self._is_step_stuck:
            try:
                yield
            finally:
                self._is_step_stuck = False

    def _complete(self, savable: Savable, entry: _core.Entry) -> None:
        savable.complete(entry)
        if self._is_step_stuck and entry.step:
            # A moving average may be a new tensor at each step, which the GPU has then not filled.
            entry.step, entry.is_mid_step = entry.step - 1, entry.is_mid_step or savable.has_changed_copy_of_weights()

    def autosave(self, values: Mapping[str, Any], number: int) -> None:
        """While the main thread is between two steps. The training goes on while the disk catches up."""
        began_at, step = time.monotonic(), self._clock.count

        def report(saved_step: int, pause: float) -> None:
            link.send(messages.Autosaved(self._number, number, saved_step, int(1000 * pause)))

        def fail(error: Exception, pause: float) -> None:
            link.notice(f"an autosave failed, and the one before it stays ({error})")
            report(-1, pause)

        def finish(commit: Callable[[], None], pause: float) -> None:
            try:
                commit()
                report(step, pause)
            except _core.Refusal as error:
                fail(error, pause)

        try:
            self.wait()
            with pausing.only_save():
                values = expressions.with_attributes(self._cell, values)
                savable = self._gather(values, self._trained.has_stepped, is_silent=True)
                entry = self.new_entry(_core.Kind.AUTOSAVE)
                entry.round = number
                self._complete(savable, entry)
                if not entry.names:
                    return report(-1, 0)
                commit = storing.to_disk(savable, entry, self.folder, lambda: None)
        except Exception as error:
            return fail(error, time.monotonic() - began_at)
        self._committing = threading.Thread(target=finish, args=(commit, time.monotonic() - began_at), daemon=True)
        self._committing.start()

    def autosave_while_it_runs(self, values: Mapping[str, Any], number: int) -> None:
        """On another thread, for a cell that has stopped making steps."""
        self.wait()
        with pausing.main_thread_paused(self._clock, lambda: None), self._beside_queued_work(lambda: None):
            self.autosave(values, number)

    def drop_autosaves(self, before_round: int) -> None:
        with contextlib.suppress(_core.Refusal):
            if self.folder is not None:
                self.folder.drop_unneeded(before_round)

    def on_first_step(self, values: Mapping[str, Any], variables: Variables) -> None:
        """Refuses pulls that cannot be met, and warns of a full store while there is still time to choose another."""
        self._refuse_launchers(values)
        frameworks.load("partial_values").refuse_pulls(values, self._cell["pull"])
        size = sum(map(tensors.size_of, variables.stepped))
        # Most optimizers keep two more numbers for each weight.
        deadlines.watch(self._clock, 3 * size, self._cell["autosaves"])
        space = self.folder.free_space() if self.folder is not None and place.local_rank == 0 else None
        is_asked = bool(self._cell["pull"] or self._cell["gather"])
        if space is not None and size > (space[1] if is_asked else space[1] // 2):
            link.notice(
                f"what is being trained takes {_core.format_bytes(size)}, and will not fit in "
                f"{'' if is_asked else 'half of '}{space[0]}, which has {_core.format_bytes(space[1])} free. "
                "It cannot be autosaved; store= names another folder"
            )

    def _refuse_launchers(self, values: Mapping[str, Any]) -> None:
        for name in launchers_among(values):
            for option in ("pull", "gather"):
                if name in self._cell[option] and name not in self._cell["expressions"]:
                    raise TransferError(
                        f"cannot bring back `{name}`: a {type(values[name]).__name__} belongs to the process that "
                        f"made it. Name what you need of it, such as its model, in {option}="
                    )

    def wait(self) -> None:
        """Until every save that another thread has begun is complete."""
        with pausing.only_save():
            committing = self._committing
        if committing is not None:
            committing.join()

    def _still_working(self) -> None:
        if (now := time.monotonic()) > self._told_at + 0.5:
            self._told_at = now
            link.send(messages.Saving(self._number))
