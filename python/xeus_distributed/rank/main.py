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
from typing import Any, NoReturn

from .. import _core, adapters, children, interrupts
from ..streams import use_line_writers
from ..transfer.sources import let_inspect_find_classes
from . import display, ending, link, position, preload, prompts, saving, stack_dumps
from .cell import Cell
from .namespace import Namespace


def main() -> NoReturn:
    _core.die_with_parent()
    link.connect()
    command = list(sys.orig_argv)
    sys.path[:] = json.loads(sys.argv.pop(1))
    # Kept, because a module's globals are cleared when it is dropped.
    sys.modules["xeus_distributed.rank.boot"] = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    _set_up_process()
    preload.run(command)
    for descriptor in (link.STACK_DESCRIPTOR, link.CONTROL_DESCRIPTOR):
        os.set_inheritable(descriptor, False)
    folder = os.environ.pop("XEUS_DISTRIBUTED_FOLDER")

    inbox: queue.SimpleQueue[dict[str, Any] | Cell] = queue.SimpleQueue()
    namespace = Namespace()
    make_cell = functools.partial(Cell, folder=folder, namespace=namespace)
    _thread.start_new_thread(_listen, (inbox, make_cell, _thread.get_ident()))
    cell = None
    while True:
        order = inbox.get()
        if isinstance(order, Cell):
            cell = order
            cell.run()
        elif order["type"] == "leave":
            ending.finish(namespace.values)
            os._exit(0)
        elif cell is not None:
            cell.release()


def _set_up_process() -> None:
    interrupts.handle_with(lambda: None)
    stack_dumps.arm()
    # The only other thread is ours, and it holds no lock that a fork needs.
    warnings.filterwarnings("ignore", r"This process \(pid=\d+\) is multi-threaded", DeprecationWarning)
    use_line_writers("backslashreplace")
    let_inspect_find_classes()
    children.install()
    display.install()
    prompts.install()
    saving.install()
    adapters.install()


def _listen(
    inbox: queue.SimpleQueue[dict[str, Any] | Cell], make_cell: Callable[[Any], Cell], main_thread: int
) -> None:
    """Answers while the main thread is busy or stuck."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    cell = None
    for order in link.orders():
        if order["type"] == "cell":
            inbox.put(cell := make_cell(order))
        elif order["type"] == "stopping" and cell is not None:
            cell.stop.watch(main_thread)
        elif order["type"] == "save" and cell is not None:
            _thread.start_new_thread(cell.save_now, (main_thread,))
        elif order["type"] == "caught_up":
            link.caught_up.put(None)
        elif order["type"] == "roll_call":
            link.report("present")
        elif order["type"] == "where":
            position.report(main_thread)
        elif order["type"] == "sever":
            if (collectives := adapters.loaded_collectives()) is not None:
                # Aborting NCCL can block, and this thread has to go on answering.
                _thread.start_new_thread(collectives.sever, ())
        elif order["type"] == "answer":
            prompts.answers.put(order["text"])
        else:
            inbox.put(order)
    os._exit(1)
