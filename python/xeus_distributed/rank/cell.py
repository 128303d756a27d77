"""Runs one cell in a rank and reports how it went."""

from __future__ import annotations

import _thread
import contextlib
import functools
import json
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from importlib import invalidate_caches

from .. import _core
from ..common import gpu_placement, interrupts, place, snapshot
from ..common.cell_format import Description, Group, GroupNotes, Notes
from ..common.kinds import has_class_named
from ..node import node_paths
from ..transfer import rebuild, references, sent_objects
from ..transfer.frameworks import launchers_among
from ..transfer.sources import Source
from . import ending, errors, execution, frameworks, gpu_work, link, messages
from .diagnosis import likenesses, observing, position
from .front_end import colab_secrets, metrics, prompts
from .map_team import MapTeam
from .receiving import library_settings
from .receiving.namespace import Namespace
from .results import expressions, owed, pausing, saving
from .signals import Signals
from .start import first_imports, runtimes
from .stopping import Stop
from .training.hand_updates import HandUpdates
from .training.step_clock import StepClock
from .training.trained import Trained

_FILE_NAME = "distributed_cell.py"
_GIVE_UP_SIGNAL = signal.SIGRTMIN + 3
_WAIT_FOR_SIGTERM = 0.5
_WAIT_FOR_REPORT = 1


class Cell:
    """One cell in this rank: it receives the names, runs the body, hands over the results and reports.

    `run` is for the main thread. Other threads may ask the cell to save, or to give up a wait.
    """

    def __init__(
        self,
        order: messages.RunCell,
        description: Description,
        folder: str,
        namespace: Namespace,
        clock: StepClock,
        trained: Trained,
        hand_updates: HandUpdates,
        signals: Signals,
    ) -> None:
        self._clock, self._trained, self._hand_updates = clock, trained, hand_updates
        self._signals = signals
        self.grace = description["grace"]
        self.is_in_rescue = False
        self._order = order
        self._folder = folder
        self._path = os.path.join(folder, order.module)
        self._namespace = namespace
        self._description = description
        self._link = link.CellLink(
            order.cell, self._description["serial"], description["token"], description["has_widgets"]
        )
        self._group = self._description["group"]
        self._interruptible = False
        self.stop = Stop(order.cell)
        self.saver = saving.Saver(order, description, clock, trained)
        self._link.team = MapTeam(order.cell, description, self.saver.folder, namespace.values)
        self._is_pruned = self._is_partial = False
        self._loaded = False
        self._value = b""
        self._calls_before: dict[str, int] = {}
        self._has_handed_over = False
        self._why_given_up = ""
        self._had_lost_gpu = False
        self.exit_code = 0
        self.began_at_ns = time.time_ns()

    def run(self) -> None:
        began_at = time.monotonic()
        # The handler is installed for each cell, since Lightning leaves SIGINT ignored after an interrupt.
        interrupts.handle_with(self._on_interrupt)
        signal.signal(_GIVE_UP_SIGNAL, lambda *_: self._clock.between_steps(self._raise_for_lone_wait))
        self._had_lost_gpu = bool(gpu_work.failure())
        self._clock.begin_cell(self._order.cell)
        self._trained.begin_cell(
            functools.partial(self.saver.on_first_step, self._namespace.values),
            functools.partial(self.saver.save_before_release, self._namespace.values),
        )
        self._hand_updates.begin_cell()
        self._run_catching_errors(self._run_body)
        self.stop.has_left_the_cell = True
        self._clock.landing.call_off()
        self._hand_updates.check(sys._getframe())
        self._save_if_failed()
        if self._group is None:
            self.stop.waits_for_threads = True
            self._run_catching_errors(ending.join_threads)
            self.stop.waits_for_threads = False
        if self.exit_code == 0 and self._order.selected:
            self._run_catching_errors(self._collect)
        self._save_if_failed()
        if (
            self.exit_code == 0
            and self._order.selected
            and not self._is_pruned
            and (self._trained.has_stepped or (self._trained.is_unsaved and self._description["pull"]))
        ):
            # A handler of SIGTERM, such as Lightning's, may end the cell cleanly before the agent's order has come.
            was_stopped = self.stop.was_asked.is_set() or self._signals.has_come_since(signal.SIGTERM, began_at)
            self._save_undisturbed(lambda: self.saver.save_unpulled(self._namespace.values, was_stopped))
        self.saver.wait()
        has_spare = self._has_spare()
        weights = self.saver.digest_if_worth_saving(self.stop.was_asked.is_set()) if has_spare else ""
        trained = self.saver.trained_names if weights else []
        self._trained.release()
        self._settle_gpu()
        if (verifying := frameworks.loaded("verifying")) is not None:
            verifying.leave_cell()
        metrics.end_cell(self.exit_code == 0)
        notes: Notes = {
            "generators": self._moved_generators(),
            "group": self._group and self._notes(self._group),
            "unsaved": self.saver.unsaved_names,
            "launchers": launchers_among(self._namespace.values),
            "is_partial": self._is_partial,
        }
        # An exit handler may end the process, and with it the parcels' files.
        if not link.wait_until_parcels_are_taken() and self._has_handed_over:
            self.save_here()
        self._link.team.end_cell(self.exit_code == 0 and not self.stop.was_asked.is_set())
        if self._group is None:
            kept = [*self._description["needed_by_pulled"], *trained] if has_spare else ()
            self._run_catching_errors(functools.partial(ending.finish, self._namespace.values, kept))
        ending.flush_streams()
        likenesses.report_files(self._order.cell, self._order.trial is not None)
        collectives = frameworks.loaded_collectives()
        self.stop.is_over = True
        self._link.close(
            messages.Finished(
                self._order.cell,
                hosts_store=place.rank == 0 and collectives is not None and collectives.has_started(),
                has_spare=has_spare,
                value=self._value,
                notes=json.dumps(notes).encode() if any(notes.values()) else b"",
                weights=weights,
            )
        )
        prompts.withdraw(self._order.cell)

    def _settle_gpu(self) -> None:
        if gpu_work.cuda_in_use() is None:
            return
        if (collectives := frameworks.loaded_collectives()) is not None and self._group is not None:
            if self.exit_code != 0:
                collectives.abort_if_stuck()
        elif collectives is not None and collectives.are_queued():
            # A peer that waits in NCCL does not notice that this rank has gone, so the supervisor has to.
            position.report(self._order.cell, _thread.get_ident(), self.began_at_ns, is_final=True)
        if self._group is not None and (why := gpu_work.failure()):
            link.notice(
                f"rank {place.rank} cannot use its GPU any more ({why}). Pull what you need of its variables on the "
                "CPU, and then start again with %distributed stop"
            )

    def give_up_waiting(self, reason: str) -> None:
        """Makes the cell's wait in a collective raise `reason`. Call it on another thread.

        The signal is sent before the abort, so that no code runs on what an aborted collective has left.
        """
        self._why_given_up = reason
        signal.pthread_kill(threading.main_thread().ident or 0, _GIVE_UP_SIGNAL)
        _thread.start_new_thread(frameworks.load("collectives").abort, ())

    def _raise_for_lone_wait(self) -> None:
        if self._interruptible:
            raise RuntimeError(self._why_given_up) from None

    def save_now(self) -> None:
        """On another thread: this rank is about to be ended, or the supervisor wants its spare copies."""
        if self._can_save() and (self._has_spare() or not self._has_handed_over):
            kind = _core.Kind.UNPULLED if self.stop.is_over and self.exit_code == 0 else _core.Kind.CUT_SHORT
            self.saver.save_while_it_runs(self._namespace.values, kind)
        else:
            link.send(messages.Saved(self._order.cell))

    def save_and_hold_still(self) -> None:
        """On another thread. The cell waits for the SIGTERM that follows, since no save would have its further work."""
        with pausing.only_save():
            self.save_now()
            if not self.stop.has_left_the_cell:
                time.sleep(_WAIT_FOR_SIGTERM)

    def save_here(self) -> None:
        """On the main thread, which is not in the middle of a step."""
        if self._can_save():
            values, kind = self._namespace.values, _core.Kind.CUT_SHORT
            self._save_undisturbed(lambda: self.saver.save_last(values, kind, self.is_in_rescue))

    def save_before_exit(self) -> None:
        """For a rank that has lost its supervisor after the cell. A group may have trained in earlier cells too."""
        if self._group is not None and self._trained.is_unsaved:
            self.saver.save_before_exit(self._namespace.values)
        if self._group is None and self._has_spare():
            self.save_here()
        self._run_catching_errors(functools.partial(ending.finish, self._namespace.values))

    def autosave_at(self, step: int, number: int) -> None:
        """Autosaves at that step. If the step does not come, at the next `report`, and failing that at any moment."""
        clock, values = self._clock, self._namespace.values
        work = functools.partial(self.saver.autosave, values, number)

        def at_report() -> None:
            if clock.landing.take_over(work):
                work()

        def ensure_autosave() -> None:
            while clock.landing.is_waiting_to_do(work) and clock.patience():
                time.sleep(0.1)
            if clock.landing.is_waiting_to_do(work):
                clock.at_next_report = at_report
                time.sleep(_WAIT_FOR_REPORT)
            if clock.landing.take_over(work):
                self.saver.autosave_while_it_runs(values, number)

        clock.landing.choose(step, work)
        _thread.start_new_thread(ensure_autosave, ())

    def _can_save(self) -> bool:
        return self._loaded and self._order.selected

    def _save_undisturbed(self, save: Callable[[], None]) -> None:
        if self.stop.has_left_the_cell:
            # The cell's code has ended, so what a signal's handler raises must not cut off the last report.
            with contextlib.suppress(BaseException):
                pausing.undisturbed(save)
        else:
            pausing.undisturbed(save)

    def release(self) -> None:
        if self._has_spare():
            self._run_catching_errors(functools.partial(ending.drop_values, self._namespace.values))
        os._exit(self.exit_code & 0xFF)

    def _has_spare(self) -> bool:
        """Whether this rank has pulled names that another rank owes, and could stand in if that rank dies."""
        order, description = self._order, self._description
        # In a sweep, only a trial's first rank gives the gathered names.
        names = [] if order.owes_pulled else description["pull"]
        names = description["gather"] if order.trial is not None and not order.owes_gathered else names
        return self.exit_code == 0 and order.selected and not self._namespace.values.keys().isdisjoint(names)

    def _save_if_failed(self) -> None:
        if (self.exit_code != 0 or self.is_in_rescue or _core.was_terminated()) and self.saver.has_work():
            self.save_here()
        if _core.was_terminated():
            self.saver.wait()
            _core.die_of(signal.SIGTERM)

    def _on_interrupt(self) -> None:
        self._clock.between_steps(self._raise_interrupt)

    def _raise_interrupt(self) -> None:
        if self._interruptible and not self.stop.was_raised:
            raise self.stop.interrupt()

    def _run_catching_errors(self, step: Callable[[], None]) -> None:
        """Runs `step` so that it can be interrupted. The cell's first error is reported, and sets the exit code."""
        # The blocks are nested, so that an interrupt which lands while another error unwinds is still caught.
        try:
            try:
                self._interruptible = True
                step()
            finally:
                self._interruptible = False
        except BaseException as error:
            if (code := errors.exit_code_of(error)) != 0 and self.exit_code == 0:
                self.exit_code = code
                self._trained.note_failure(error.__traceback__)
                report = errors.describe(self._order.cell, error)
                report.summary = self._why_given_up or report.summary
                if link.is_rank():
                    link.send(report)
                else:
                    print(report.traceback, file=sys.stderr)
        # A fork that the cell made has run to the cell's end too.
        if not link.is_rank():
            ending.flush_streams()
            os._exit(self.exit_code & 0xFF)

    def _run_body(self) -> None:
        description, values = self._description, self._namespace.values
        self._namespace.mark()
        self._link.open()
        source = execution.register(description, self._order.source)
        attempt = f"{description['token']}-{self._order.trial}-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        snapshot.use(self._order.snapshot_path or node_paths.SNAPSHOT, os.path.join(self._folder, f"writes-{attempt}"))
        if self._group:
            self._namespace.apply_changes(self._group["changes"])
        node_paths.fill_in_home(self._group["changes"]["environment"] if self._group else ())
        directory = node_paths.directory_here(description["directory"])
        sys.argv[0], values["__file__"] = self._path, os.path.join(directory, _FILE_NAME)
        if description["may_import"]:
            invalidate_caches()
        self._link.has_notebook = description["kind"] == "ordinary"
        if description["colab_secrets"] is not None:
            colab_secrets.begin_cell(description["colab_secrets"])
        first_imports.expect(description["first_packages"])
        self._namespace.expect_module_changes(description)
        frameworks.begin_cell(description["imports"])
        metrics.begin_cell(self._order.cell)
        observing.prepare(description, source.text)
        library_settings.apply(description["state"], early=True)
        self._prepare_runtime()
        if description["needs_shell"]:
            execution.provide_shell(self._folder)
        try:
            self._namespace.receive(description, self._order.data_path, self._order.trial, self.saver)
        finally:
            self._namespace.mark()
        library_settings.apply(description["state"], early=False)
        self._loaded = True
        # A rank that has just said that it has nothing to save must not begin.
        self.saver.wait()
        if description["kind"] == "background":
            link.send(messages.Loaded(self._order.cell))
        if self._order.selected:
            code = execution.compile_cell(description, source, self._path)
            if self._group:
                for name in self._group["deleted"]:
                    references.release(values.get(name))
            with observing.cell_body(description, self._order.trial, self._folder, self.saver, self.stop):
                likenesses.begin_cell(self._order.trial is not None)
                try:
                    if description["resuming"] is None:
                        self._value = execution.execute(description, code, values)
                    else:
                        self._run_resumable(source)
                except Exception as error:
                    if self._order.trial is None or not has_class_named(error, "TrialPruned"):
                        raise
                    self._is_pruned = True

    def _run_resumable(self, source: Source) -> None:
        # Only the ranks of such a cell pay for this import.
        from . import resumed_cell

        description, values = self._description, self._namespace.values

        def execute(rewriter: object) -> None:
            code = execution.compile_cell(description, source, self._path, rewriter)
            self._value = execution.execute(description, code, values)

        assert self.saver.folder is not None
        self._is_partial = resumed_cell.run(description, self._order, self.saver.folder, self._clock, values, execute)

    def _prepare_runtime(self) -> None:
        description = self._description
        is_lost = self._group is not None and self._group["process_group_lost"]
        if is_lost and (collectives := frameworks.loaded_collectives()) is not None:
            collectives.discard()
        try:
            if description["init"]:
                gpu_placement.use_only_own_gpu()
                runtimes.start(description["init"])
        finally:
            if (collectives := frameworks.loaded_collectives()) is not None:
                self._calls_before = collectives.calls_so_far()

    def _collect(self) -> None:
        description, values = self._description, self._namespace.values
        frameworks.check_cell()
        if self._is_pruned:
            self._namespace.assign(dict.fromkeys(description["gather"]))
        else:
            self._namespace.assign(expressions.evaluate(description, values))
        # NCCL's collectives may still be queued, and would be cut off with the process.
        if not self._had_lost_gpu:
            gpu_work.wait_for_queued_work()
        entry = self.saver.new_entry(_core.Kind.RESULTS)
        if self._trained.has_stepped and self._order.owes_pulled:
            entry.first_weights, entry.weights = self._trained.stepped.digests_of_weights()
        self._has_handed_over = owed.hand_over(self._order, description, values, entry, self.saver.folder)
        if self._order.trial is not None and place.rank > 0:
            return
        if self._order.trial is not None:
            gathered = metrics.describe_numbers({name: values[name] for name in description["gather"]})
            link.send(messages.Gathered(self._order.cell, "pruned" if self._is_pruned else gathered))
            if not self._is_pruned:
                likenesses.report_trial(self._order.cell, description, values)
        self._namespace.copies.report(self._order.cell, values, description["pull"])
        if place.world_size > 1 and "torch.nn" in sys.modules:
            cell, pull = self._order.cell, description["pull"]
            has_compared = bool(pull) and frameworks.load("replicas").report(cell, values, pull, place.world_size)
            if self._trained.has_stepped and self._order.trial is None:
                frameworks.load("lone_training").report(cell, description, self._trained.stepped, has_compared)
        if self._group is not None and description["pull"]:
            pulled = values.keys() & {*description["pull"], *description["linked"]}
            self._namespace.note_as_pulled(description["serial"], pulled)

    def _moved_generators(self) -> str:
        has_run = self._loaded and self._order.selected and place.rank == 0
        return library_settings.moved_generators() if has_run and self._description["moves_generators"] else ""

    def _notes(self, group: Group) -> GroupNotes:
        namespace = self._namespace
        assigned_now = namespace.note_assignments(group["moved"])
        collectives = frameworks.loaded_collectives()
        progress = collectives.progress(self._calls_before) if collectives else {}
        return {
            "loaded": self._loaded,
            "names": namespace.names(),
            "assigned": [name for name in namespace.assigned if isinstance(name, str)],
            "assigned_now": [name for name in assigned_now if isinstance(name, str)],
            "plain": namespace.plain_names(),
            "lost_objects": sent_objects.take_lost(),
            "classes": rebuild.living_tokens() if group["replaces_classes"] else None,
            "collectives": progress,
            "advice": collectives.advice(namespace.values) if collectives and self.exit_code else [],
        }
