"""Runs one cell in a rank and reports how it went."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from importlib import invalidate_caches
from typing import Any

from .. import _core, adapters, interrupts
from ..adapters import gpus
from ..transfer import anchors, rebuild, references, sources
from ..transfer.pickler import Pickler
from ..transfer.progress import ProgressLine
from . import display, ending, errors, library_state, link, prompts, results, rewrite, runtimes, saving
from .namespace import Namespace
from .stopping import Stop

_FILE_NAME = "distributed_cell.py"


class Cell:
    def __init__(self, order: dict[str, Any], folder: str, namespace: Namespace) -> None:
        self._order = order
        self._folder = folder
        self._path = os.path.join(folder, order["module"])
        self._namespace = namespace
        self._header: dict[str, Any] = json.loads(order["header"])
        self._in_group = "group" in self._header
        self._interruptible = False
        self.stop = Stop()
        self._saver = saving.Saver(self._header)
        self._loaded = False
        self._value = ""
        self._results: _core.MemoryFile | None = None
        self._exit_code = 0

    def run(self) -> None:
        # Each cell, since Lightning leaves SIGINT ignored after an interrupt.
        interrupts.handle_with(self._on_interrupt)
        self._attempt(self._run_body)
        self.stop.has_left_the_cell = True
        self._save_if_failed()
        if not self._in_group:
            self.stop.waits_for_threads = True
            self._attempt(ending.join_threads)
            self.stop.waits_for_threads = False
        if self._exit_code == 0 and self._order["selected"]:
            self._attempt(self._collect)
        self._save_if_failed()
        saving.wait()
        notes = self._notes() if self._in_group else {}
        if not self._in_group:
            self._attempt(functools.partial(ending.finish, self._namespace.values))
        ending.flush_streams()
        collectives = adapters.loaded_collectives()
        self.stop.is_over = True
        link.end_cell(
            value=self._value,
            results="" if self._results is None else self._results.path,
            notes=json.dumps(notes),
            lingers=link.rank == 0 and collectives is not None and collectives.has_started(),
        )
        prompts.withdraw()

    def save_now(self, main_thread: int) -> None:
        """On another thread: the core is about to end this rank."""
        if self._loaded and self._order["selected"] and self._results is None:
            self._saver.save_while_it_runs(self._namespace.values, main_thread)
        else:
            link.report("saved", path="")

    def release(self) -> None:
        """The core has mapped the results."""
        self._results = None
        self._saver.release()
        if not self._in_group:
            os._exit(self._exit_code & 0xFF)

    def _save_if_failed(self) -> None:
        has_results = self._header["pull"] or self._header["gather"]
        if self._exit_code != 0 and has_results and self._loaded and self._order["selected"]:
            self._saver.save_results(self._namespace.values)

    def _on_interrupt(self) -> None:
        if self._interruptible and not self.stop.was_raised:
            raise self.stop.interrupt()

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
        header, values = self._header, self._namespace.values
        self._namespace.mark()
        link.begin_cell(header["serial"])
        source = sources.Source(header["file"], header["label"], self._order["source"])
        sources.remember(source)
        sources.labels[source.filename] = source.label
        Pickler.class_token_prefix = header["token"]
        group = header.get("group", {})
        self._namespace.apply_changes(group.get("changes", {}))
        sys.argv[0], values["__file__"] = self._path, os.path.join(header["directory"], _FILE_NAME)
        if header["may_import"]:
            invalidate_caches()
        adapters.begin_cell(header["imports"])
        if (collectives := adapters.loaded_collectives()) is not None:
            if group.get("process_group_lost"):
                collectives.discard()
            collectives.begin_cell()
        if header["init"]:
            gpus.keeps_placement = False
            runtimes.start(header["init"])
        if header["needs_shell"]:
            from . import shell

            vars(builtins)["get_ipython"] = functools.partial(shell.get, self._folder)
        try:
            library_state.apply(header["state"], early=True)
            self._namespace.receive(header, self._order.get("payload"), self._order.get("trial"), self._saver)
        finally:
            self._namespace.mark()
        library_state.apply(header["state"], early=False)
        library_state.announce(header["left_behind"])
        self._loaded = True
        if self._order["selected"]:
            with _timed() if header["is_timed"] else contextlib.nullcontext():
                self._execute(source)

    def _execute(self, source: sources.Source) -> None:
        header, values = self._header, self._namespace.values
        own_file = self._path if "__file__" in source.text else ""
        code = _compile(source.text, source.filename, header["flags"], header["shows_value"], self._in_group, own_file)
        for name in self._header.get("group", {}).get("deleted", ()):
            references.release(values.get(name))
        try:
            if code.co_flags & inspect.CO_COROUTINE:
                _run_coroutine(eval(code, values))
            else:
                exec(code, values)
            value = values.pop(rewrite.VALUE, None)
            if hasattr(type(value), "_ipython_display_"):
                display.display(value)
            elif value is not None:
                self._value = display.encode(*display.format_value(value))
        finally:
            if link.is_rank():
                display.show_open_figures()

    def _collect(self) -> None:
        header, values = self._header, self._namespace.values
        adapters.check_cell()
        gpus.wait_for_queued_work()
        pulls = link.rank == min(index % link.world_size for index in header["ranks"])
        if names := header["gather"] + (header["pull"] if pulls else []):
            with contextlib.closing(
                ProgressLine("bringing back", lambda text: sys.stderr.write(f"\r{text or ' '}\r"))
            ) as progress:
                self._results = results.pack(values, names, header, progress)
        if self._in_group and header["pull"]:
            shared = values.keys() & {*header["pull"], *header["linked"]}
            self._namespace.note_as_shared(shared)
            for name in shared:
                anchors.hold_pulled(link.cell_serial, name, values[name])

    def _notes(self) -> dict[str, Any]:
        """What the notebook has to know to serve the group's next cell."""
        namespace, group = self._namespace, self._header["group"]
        assigned_now = namespace.note_assignments(group["moved"])
        collectives = adapters.loaded_collectives()
        progress = collectives.progress() if collectives else {}
        return {
            "loaded": self._loaded,
            "names": [name for name in namespace.values if isinstance(name, str) and name.isidentifier()],
            "assigned": [name for name in namespace.assigned if isinstance(name, str)],
            "assigned_now": [name for name in assigned_now if isinstance(name, str)],
            "plain": namespace.plain_names(),
            "lost_anchors": anchors.take_lost(),
            "classes": rebuild.living_tokens() if group["replaces_classes"] else None,
            "collectives": progress,
            "advice": collectives.advice(namespace.values) if collectives and self._exit_code else [],
        }


@functools.lru_cache(maxsize=16)
def _compile(text: str, filename: str, flags: int, shows_value: bool, in_group: bool, own_file: str) -> Any:
    # The notebook has compiled this text already, and shown its warnings once.
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text, filename)
        if shows_value:
            rewrite.keep_last_value(tree)
        if in_group:
            rewrite.mark_assignments(tree.body)
        if own_file:
            rewrite.let_it_read_its_own_file(tree, own_file)
        return compile(tree, filename, "exec", flags, dont_inherit=True)


@contextlib.contextmanager
def _timed() -> Iterator[None]:
    """For `%%time`. IPython's own would run the cell as a text, and lose its lines and its functions' source."""
    before, start = os.times(), time.perf_counter()
    try:
        yield
    finally:
        user, system = os.times().user - before.user, os.times().system - before.system
        print(f"CPU times: user {user:.2f} s, sys: {system:.2f} s, total: {user + system:.2f} s")
        print(f"Wall time: {time.perf_counter() - start:.3f} s")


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
