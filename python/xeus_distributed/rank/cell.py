"""Runs one cell in a rank and reports how it went."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import json
import os
import sys
import warnings
from collections.abc import Callable
from importlib import invalidate_caches
from typing import Any

from .. import _core, adapters, interrupts
from ..adapters import gpus
from ..transfer import anchors, sources
from ..transfer.pickler import Pickler
from ..transfer.progress import ProgressLine
from . import display, ending, errors, link, runtimes
from .namespace import Namespace

_VALUE = "<value>"


class Cell:
    def __init__(self, order: dict[str, Any], folder: str, namespace: Namespace) -> None:
        self._order = order
        self._path = os.path.join(folder, order["module"])
        self._namespace = namespace
        self._header: dict[str, Any] = json.loads(order["header"])
        self._in_group = "group" in self._header
        self._interruptible = False
        self._interrupted = False
        self._loaded = False
        self._completed = False
        self._value = ""
        self._results: _core.MemoryFile | None = None
        self._exit_code = 0

    def run(self) -> None:
        # Each cell, since Lightning leaves SIGINT ignored after an interrupt.
        interrupts.handle_with(self._on_interrupt)
        self._attempt(self._run_body)
        if not self._in_group:
            self._attempt(ending.join_threads)
        if self._exit_code == 0 and self._order["selected"]:
            self._attempt(self._collect)
        notes = self._notes() if self._in_group else {}
        if not self._in_group:
            self._attempt(functools.partial(ending.finish, self._namespace.values))
        ending.flush_streams()
        collectives = adapters.loaded_collectives()
        link.end_cell(
            value=self._value,
            results="" if self._results is None else self._results.path,
            notes=json.dumps(notes),
            lingers=link.rank == 0 and collectives is not None and collectives.has_started(),
        )

    def release(self) -> None:
        """The core has mapped the results."""
        self._results = None
        if not self._in_group:
            os._exit(self._exit_code & 0xFF)

    def _on_interrupt(self) -> None:
        if self._interruptible and not self._interrupted:
            self._interrupted = True
            raise KeyboardInterrupt

    def _attempt(self, step: Callable[[], None]) -> None:
        # Nested, so that an interrupt which lands as another error unwinds is still caught here.
        try:
            try:
                self._interruptible = True
                step()
            finally:
                self._interruptible = False
        except BaseException as error:
            if (code := errors.exit_code_of(error)) != 0 and self._exit_code == 0:
                self._exit_code = code
                fields = errors.describe(error)
                if link.is_rank():
                    link.report("error", **fields)
                else:
                    print(fields["traceback"], file=sys.stderr)
        # A fork that the cell made has run to the cell's end too.
        if not link.is_rank():
            ending.flush_streams()
            os._exit(self._exit_code & 0xFF)

    def _run_body(self) -> None:
        header = self._header
        self._namespace.mark()
        link.begin_cell(header["serial"])
        source = sources.Source(self._path, header["label"], self._order["source"])
        sources.remember(source)
        Pickler.class_token_prefix = header["token"]
        sys.argv[0] = self._namespace.values["__file__"] = self._path
        group = header.get("group", {})
        self._namespace.apply_changes(group.get("changes", {}))
        invalidate_caches()
        if (collectives := adapters.loaded_collectives()) is not None:
            if group.get("process_group_lost"):
                collectives.discard()
            collectives.begin_cell()
        if header["init"]:
            gpus.keeps_placement = False
            runtimes.start(header["init"])
        try:
            self._namespace.receive(header, self._order.get("payload"), self._order.get("trial"))
        finally:
            self._namespace.mark()
        self._loaded = True
        if self._order["selected"]:
            self._execute(source)

    def _execute(self, source: sources.Source) -> None:
        # The notebook has compiled this text already, and shown its warnings once.
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source.text, source.filename)
            if self._header["shows_value"] and isinstance(last := tree.body[-1], ast.Expr):
                target = ast.copy_location(ast.Name(_VALUE, ast.Store()), last)
                tree.body[-1] = ast.copy_location(ast.Assign([target], last.value), last)
            code = compile(tree, source.filename, "exec", self._header["flags"], dont_inherit=True)
        values = self._namespace.values
        try:
            if code.co_flags & inspect.CO_COROUTINE:
                _run_coroutine(eval(code, values))
            else:
                exec(code, values)
            self._completed = True
            value = values.pop(_VALUE, None)
            if hasattr(type(value), "_ipython_display_"):
                display.display(value)
            elif value is not None:
                self._value = display.encode(*display.format_value(value))
        finally:
            if link.is_rank():
                display.show_open_figures()

    def _collect(self) -> None:
        adapters.check_cell()
        gpus.wait_for_queued_work()
        if self._in_group:
            for name in self._namespace.values.keys() & self._header["pull"]:
                anchors.hold_pulled(link.cell_serial, name, self._namespace.values[name])
        names = self._header["gather"] + (self._header["pull"] if link.rank == self._header["pull_from"] else [])
        if names:
            with contextlib.closing(
                ProgressLine("bringing back", lambda text: sys.stderr.write(f"\r{text or ' '}\r"))
            ) as progress:
                self._results = self._namespace.pack(names, self._header, progress)

    def _notes(self) -> dict[str, Any]:
        """What the notebook has to know to serve the group's next cell."""
        self._namespace.note_assignments(set(self._header["assigned"]) if self._completed else set())
        collectives = adapters.loaded_collectives()
        return {
            "loaded": self._loaded,
            "names": [name for name in self._namespace.values if isinstance(name, str) and name.isidentifier()],
            "assigned": [name for name in self._namespace.assigned if isinstance(name, str)],
            "plain": self._namespace.plain_names(),
            "lost_anchors": anchors.take_lost(),
            "collectives": collectives.progress() if collectives else {},
        }


@functools.cache
def _event_loop() -> Any:
    """One for the rank's life, so that a group's next cell can await what this one started."""
    import asyncio

    loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    return loop


def _run_coroutine(body: Any) -> None:
    loop = _event_loop()
    task = loop.create_task(body)
    try:
        loop.run_until_complete(task)
    except KeyboardInterrupt:
        # Lets the cell's own `finally` blocks run, and keeps it from resuming under the group's next cell.
        if task.cancel():
            with contextlib.suppress(BaseException):
                loop.run_until_complete(task)
        raise
