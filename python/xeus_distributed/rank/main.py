"""A rank's life: set up, wait for a cell, run it, and either end or wait for the group's next."""

from __future__ import annotations

import _thread
import functools
import json
import os
import queue
import signal
import sys
import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, assert_never

from .. import _core, children, reporting
from ..common import interrupts
from ..common.cell_format import CONDITIONS_VARIABLE, Description
from ..common.import_hooks import when_imported
from ..common.streams import use_line_writers
from ..node import node_paths
from ..transfer import rebuild
from ..transfer.sources import let_inspect_find_classes
from . import ending, frameworks, link, map_team, messages
from .cell import Cell
from .diagnosis import likenesses, position, stack_dumps
from .front_end import display, metrics, prompts, requests, widget_comms
from .receiving.namespace import Namespace
from .rescue import Rescue
from .results import pausing
from .signals import Signals
from .training.hand_updates import HandUpdates
from .training.step_clock import StepClock
from .training.trained import Trained

if TYPE_CHECKING:
    from .inner.background import Background


def main() -> NoReturn:
    _core.die_with_parent()
    node_paths.use_path(json.loads(sys.argv.pop(1)))
    node_paths.start_in_directory()
    # The boot script's module is kept, because a module's globals are cleared when it is dropped.
    sys.modules["xeus_distributed.rank.boot"] = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    _set_up_process()
    _take_import_conditions()
    if (settings := os.environ.pop("XEUS_DISTRIBUTED_TEMPLATE", None)) is not None:
        from .start import template

        template.serve(settings)
    link.connect()
    interrupts.handle_with(lambda: None)
    metrics.install()
    for descriptor in (link.STACK_DESCRIPTOR, link.CONTROL_DESCRIPTOR):
        os.set_inheritable(descriptor, False)

    listener = _Listener(os.environ.pop("XEUS_DISTRIBUTED_FOLDER"))
    _thread.start_new_thread(listener.listen, ())
    while True:
        listener.work_for_main_thread.get()()


def _take_import_conditions() -> None:
    if names := [name for name in os.environ if name.startswith(CONDITIONS_VARIABLE)]:
        from ..state import import_conditions

        import_conditions.expect([json.loads(os.environ.pop(name)) for name in names])


def _set_up_process() -> None:
    """The part of a rank's set-up that a template can do once for all its forks."""
    # A fork drops the handler that `interrupts` installs. This empty one ignores SIGINT until the rank installs that.
    signal.signal(signal.SIGINT, lambda *_: None)
    stack_dumps.arm()
    # The only other thread is ours, and it holds no lock that a fork needs.
    warnings.filterwarnings("ignore", r"This process \(pid=\d+\) is multi-threaded", DeprecationWarning)
    use_line_writers("backslashreplace")
    let_inspect_find_classes()
    rebuild.use_token_prefix(lambda: link.cell().class_token)
    children.install()
    display.install()
    prompts.install()
    widget_comms.install()
    frameworks.install()
    map_team.install()
    requests.install()
    likenesses.install()


class _Listener:
    """Takes the supervisor's orders on a thread of its own, so that it answers even if the main thread is stuck."""

    def __init__(self, folder: str) -> None:
        self.work_for_main_thread: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._main_thread = _thread.get_ident()
        self._folder = folder
        self._namespace = Namespace()
        self._cells: dict[int, Cell] = {}
        self._inner_cells: set[int] = set()
        self._latest: Cell | None = None
        self._clock = clock = StepClock()
        self._trained = trained = Trained(self._namespace.values, self._namespace.received)
        self._signals = Signals(lambda: self._rescue.begin(self._latest, is_terminated=True, has_agent=False))
        self._rescue: Rescue = Rescue(clock, self._signals, self.work_for_main_thread.put)
        pausing.install(clock)
        reporting.after_each_report(clock.after_report)
        self._hand_updates = hand_updates = HandUpdates(clock, trained)
        when_imported(
            "torch.optim", lambda _: frameworks.load("optimizers").watch_updates(clock, trained, hand_updates)
        )
        when_imported("torch.optim", lambda _: frameworks.load("optimizers").watch_backward(hand_updates))

    def listen(self) -> NoReturn:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        for order in messages.read(link.CONTROL_DESCRIPTOR):
            self._obey(order)
        os._exit(1)

    def _obey(self, order: messages.Order | messages.BadMessage) -> None:
        match order:
            case messages.RunCell():
                self._take_cell(order, json.loads(order.description))
            case messages.WaitAtStep() | messages.CarryOn():
                self._background.obey(order)
            case messages.Stopping() | messages.ReportPosition() if order.cell in self._inner_cells:
                # A cell with `into=` is stopped by its signal alone, and its collectives cannot stall.
                pass
            case messages.Stopping() | messages.Save() | messages.Release() | messages.ReportPosition():
                self._obey_about_cell(order)
            case messages.GiveUpWaiting():
                if (cell := self._cells.get(order.cell)) is not None:
                    cell.give_up_waiting(order.reason)
            case messages.CountSteps() | messages.LandAt() | messages.DropAutosaves():
                self._obey_about_steps(order)
            case messages.Rescue():
                self._rescue.begin(self._latest, order.is_terminated, has_agent=True)
            case messages.Signalled():
                _thread.start_new_thread(self._signals.repeat_unless_seen, (order.number,))
            case messages.Answer() | messages.CaughtUp() | messages.Met() | messages.Claimed():
                link.deliver(order)
            case messages.PassedOn():
                map_team.receive(order)
            case messages.FromFrontEnd(topic="widget"):
                widget_comms.take_event(order.content)
            case messages.FromFrontEnd(topic="answer"):
                requests.take_answer(order.content)
            case messages.FromFrontEnd():
                from .diagnosis import debugger

                debugger.current.pass_on(order.content)
            case messages.AbortCollectives():
                if (collectives := frameworks.loaded_collectives()) is not None:
                    # Aborting NCCL can block, and this thread has to go on answering.
                    _thread.start_new_thread(collectives.abort, ())
            case messages.ShutDown():
                self.work_for_main_thread.put(functools.partial(_shut_down, self._namespace))
            case messages.BadMessage():
                link.send(order)
            case _:
                assert_never(order)

    @functools.cached_property
    def _background(self) -> Background:
        # Only a background job's ranks pay for this import.
        from .inner.background import Background

        return Background(self._folder, self._namespace.values)

    def _take_cell(self, order: messages.RunCell, description: Description) -> None:
        if description["kind"] == "inner":
            self._inner_cells.add(order.cell)
            self._background.start_inner_cell(order, description)
            return
        if description["kind"] == "background":
            self.work_for_main_thread.put(self._background.prepare)
        self._cells = {number: cell for number, cell in self._cells.items() if not cell.stop.is_over}
        cell = Cell(
            order,
            description,
            self._folder,
            self._namespace,
            self._clock,
            self._trained,
            self._hand_updates,
            self._signals,
        )
        self._latest = self._cells[order.cell] = cell
        self.work_for_main_thread.put(self._signals.watch)
        self.work_for_main_thread.put(cell.run)

    def _obey_about_steps(self, order: messages.CountSteps | messages.LandAt | messages.DropAutosaves) -> None:
        landing, cell = self._clock.landing, self._latest
        assert cell is not None
        match order:
            case messages.LandAt(round=0) if self._rescue.has_begun:
                self._rescue.land_at(order.step)
            case _ if self._rescue.has_begun:
                pass
            case messages.CountSteps():
                link.send(messages.StepsMade(order.request, landing.hold(), int(1000 * self._clock.patience())))
            case messages.LandAt(round=0):
                landing.choose(order.step, functools.partial(self._wait_for_stop, cell))
            case messages.LandAt():
                cell.autosave_at(order.step, order.round)
            case messages.DropAutosaves():
                _thread.start_new_thread(cell.saver.drop_autosaves, (order.before_round,))

    def _wait_for_stop(self, cell: Cell) -> None:
        link.send(messages.Landed(link.cell().number))
        cell.stop.wait_for_interrupt(self._clock.patience() + 5)

    def _obey_about_cell(
        self, order: messages.Stopping | messages.Save | messages.Release | messages.ReportPosition
    ) -> None:
        if (cell := self._cells.get(order.cell)) is None:
            link.send(messages.BadMessage(f"it is about cell {order.cell}, which this rank does not have"))
            return
        match order:
            case messages.Stopping():
                self._clock.landing.call_off()
                cell.stop.watch(self._main_thread)
                if (debugger := sys.modules.get(f"{__package__}.diagnosis.debugger")) is not None:
                    debugger.current.resume_after_interrupt(cell.stop)
                if self._inner_cells:
                    self._background.is_stopping.set()
            case messages.Save():
                _thread.start_new_thread(cell.save_and_hold_still, ())
            case messages.Release():
                self.work_for_main_thread.put(cell.release)
            case messages.ReportPosition():
                position.report(order.cell, self._main_thread, cell.began_at_ns, cell.stop.is_over)


def _shut_down(namespace: Namespace) -> NoReturn:
    ending.finish(namespace.values)
    os._exit(0)
