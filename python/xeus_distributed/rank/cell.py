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

from .. import _core, gpu_placement, interrupts, place
from ..cell_format import Description, Group, Notes
from ..transfer import rebuild, references, sent_objects, sources
from ..transfer.progress import ProgressLine
from . import (
    display,
    ending,
    errors,
    frameworks,
    gpu_work,
    library_state,
    link,
    messages,
    prompts,
    results,
    rewrite,
    runtimes,
    saving,
)
from .namespace import Namespace
from .stopping import Stop

_FILE_NAME = "distributed_cell.py"


class Cell:
    def __init__(self, order: messages.RunCell, folder: str, namespace: Namespace) -> None:
        self._order = order
        self._folder = folder
        self._path = os.path.join(folder, order.module)
        self._namespace = namespace
        self._description: Description = json.loads(order.description)
        self._link = link.CellLink(order.cell, self._description["serial"], self._description["token"])
        self._group = self._description["group"]
        self._in_group = self._group is not None
        self._interruptible = False
        self.stop = Stop(order.cell)
        self._saver = saving.Saver(order.cell, self._description)
        self._loaded = False
        self._value = b""
        self._calls_before: dict[str, int] = {}
        self._results: _core.MemoryFile | None = None
        self._exit_code = 0

    def run(self) -> None:
        # This is done for each cell, since Lightning leaves SIGINT ignored after an interrupt.
        interrupts.handle_with(self._on_interrupt)
        self._attempt(self._run_body)
        self.stop.has_left_the_cell = True
        self._save_if_failed()
        if not self._in_group:
            self.stop.waits_for_threads = True
            self._attempt(ending.join_threads)
            self.stop.waits_for_threads = False
        if self._exit_code == 0 and self._order.selected:
            self._attempt(self._collect)
        self._save_if_failed()
        saving.wait()
        notes = json.dumps(self._notes(self._group)).encode() if self._group else b""
        if not self._in_group:
            self._attempt(functools.partial(ending.finish, self._namespace.values))
        ending.flush_streams()
        collectives = frameworks.loaded_collectives()
        self.stop.is_over = True
        self._link.close(
            messages.Finished(
                self._order.cell,
                results_path="" if self._results is None else self._results.path,
                hosts_store=place.rank == 0 and collectives is not None and collectives.has_started(),
                value=self._value,
                notes=notes,
            )
        )
        prompts.withdraw(self._order.cell)

    def save_now(self, main_thread: int) -> None:
        """On another thread: the supervisor is about to end this rank."""
        if self._loaded and self._order.selected and self._results is None:
            self._saver.save_while_it_runs(self._namespace.values, main_thread)
        else:
            link.send(messages.Saved(self._order.cell, ""))

    def release(self) -> None:
        """The supervisor has mapped the results."""
        self._results = None
        self._saver.release()
        if not self._in_group:
            os._exit(self._exit_code & 0xFF)

    def _save_if_failed(self) -> None:
        has_results = self._description["pull"] or self._description["gather"]
        if self._exit_code != 0 and has_results and self._loaded and self._order.selected:
            self._saver.save_results(self._namespace.values)

    def _on_interrupt(self) -> None:
        if self._interruptible and not self.stop.was_raised:
            raise self.stop.interrupt()

    def _attempt(self, step: Callable[[], None]) -> None:
        # The blocks are nested, so that an interrupt which lands while another error unwinds is still caught.
        try:
            try:
                self._interruptible = True
                step()
            finally:
                self._interruptible = False
        except BaseException as error:
            if (code := errors.exit_code_of(error)) != 0 and self._exit_code == 0:
                self._exit_code = code
                report = errors.describe(self._order.cell, error)
                if link.is_rank():
                    link.send(report)
                else:
                    print(report.traceback, file=sys.stderr)
        # A fork that the cell made has run to the cell's end too.
        if not link.is_rank():
            ending.flush_streams()
            os._exit(self._exit_code & 0xFF)

    def _run_body(self) -> None:
        description, values = self._description, self._namespace.values
        self._namespace.mark()
        self._link.open()
        source = sources.Source(description["file"], description["label"], self._order.source.decode())
        sources.remember(source)
        sources.labels[source.filename] = source.label
        if self._group:
            self._namespace.apply_changes(self._group["changes"])
        sys.argv[0], values["__file__"] = self._path, os.path.join(description["directory"], _FILE_NAME)
        if description["may_import"]:
            invalidate_caches()
        frameworks.begin_cell(description["imports"])
        self._prepare_runtime()
        if description["needs_shell"]:
            from . import shell

            vars(builtins)["get_ipython"] = functools.partial(shell.get, self._folder)
        try:
            library_state.apply(description["state"], early=True)
            self._namespace.receive(description, self._order.data_path, self._order.trial, self._saver)
        finally:
            self._namespace.mark()
        library_state.apply(description["state"], early=False)
        library_state.announce(description["left_behind"])
        self._loaded = True
        if self._order.selected:
            with _timed() if description["is_timed"] else contextlib.nullcontext():
                self._execute(source)

    def _prepare_runtime(self) -> None:
        description = self._description
        is_lost = self._group is not None and self._group["process_group_lost"]
        if is_lost and (collectives := frameworks.loaded_collectives()) is not None:
            collectives.discard()
        try:
            if description["init"]:
                gpu_placement.keeps_placement = False
                runtimes.start(description["init"])
        finally:
            if (collectives := frameworks.loaded_collectives()) is not None:
                self._calls_before = collectives.calls_so_far()

    def _execute(self, source: sources.Source) -> None:
        description, values = self._description, self._namespace.values
        own_file = self._path if "__file__" in source.text else ""
        code = _compile(
            source.text, source.filename, description["flags"], description["shows_value"], self._in_group, own_file
        )
        for name in self._group["deleted"] if self._group else ():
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
        description, values = self._description, self._namespace.values
        frameworks.check_cell()
        gpu_work.wait_for_queued_work()
        pulls = place.rank == min(index % place.world_size for index in description["ranks"])
        if names := description["gather"] + (description["pull"] if pulls else []):
            with contextlib.closing(
                ProgressLine("bringing back", lambda text: sys.stderr.write(f"\r{text or ' '}\r"))
            ) as progress:
                self._results = results.pack(values, names, description, progress)
        if self._in_group and description["pull"]:
            pulled = values.keys() & {*description["pull"], *description["linked"]}
            self._namespace.note_as_pulled(description["serial"], pulled)

    def _notes(self, group: Group) -> Notes:
        namespace = self._namespace
        assigned_now = namespace.note_assignments(group["moved"])
        collectives = frameworks.loaded_collectives()
        progress = collectives.progress(self._calls_before) if collectives else {}
        return {
            "loaded": self._loaded,
            "names": [name for name in namespace.values if isinstance(name, str) and name.isidentifier()],
            "assigned": [name for name in namespace.assigned if isinstance(name, str)],
            "assigned_now": [name for name in assigned_now if isinstance(name, str)],
            "plain": namespace.plain_names(),
            "lost_objects": sent_objects.take_lost(),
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
        # Cancelling runs the cell's `finally` blocks, and keeps it from resuming under the group's next cell.
        if task.cancel():
            with contextlib.suppress(BaseException):
                loop.run_until_complete(task)
        raise
