"""Compiles and executes a cell's text in a rank's namespace."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import inspect
import os
import time
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

from ..common import snapshot
from ..common.cell_format import Description
from ..transfer import sources
from ..transfer.rebuild import main_namespace
from . import link, rewrite
from .front_end import display


def register(description: Description, text: bytes) -> sources.Source:
    """Makes the cell's text known to tracebacks and `inspect`."""
    source = sources.Source(description["file"], description["label"], text.decode())
    sources.remember(source)
    sources.relabel(source)
    return source


def provide_shell(folder: str) -> None:
    from . import shell

    vars(builtins)["get_ipython"] = functools.partial(shell.get, folder)


@contextlib.contextmanager
def magics_in(folder: str, values: dict[str, Any]) -> Iterator[None]:
    """In the block, magics such as `%timeit` read and assign these names, and not those of `__main__`."""
    from . import shell

    main = main_namespace()
    before = {name: value for name, value in main.items() if name.startswith("_")}
    ipython = shell.get(folder)
    # A new shell writes its own names, such as `_`, into `__main__`.
    for name in [name for name in main if name.startswith("_") and name not in before]:
        del main[name]
    main.update(before)
    values.setdefault("_dh", [os.getcwd()])
    usual_names, ipython.user_ns = ipython.user_ns, values
    try:
        yield
    finally:
        ipython.user_ns = usual_names


def compile_cell(description: Description, source: sources.Source, path: str, rewriter: Any = None) -> CodeType:
    """Compiles the cell. `path` is the file that has the cell's text. A `rewriter` is for `resume=on`."""
    own_file = path if "__file__" in source.text else ""
    kind = "group" if description["group"] is not None else description["kind"]
    compile_text = _compile if rewriter is None else functools.partial(_compile.__wrapped__, rewriter=rewriter)
    return compile_text(source.text, source.filename, description["flags"], description["shows_value"], kind, own_file)


def execute(description: Description, code: CodeType, values: dict[str, Any]) -> bytes:
    """Runs the cell, and returns the bundle of its last expression if there is one to show."""
    reloads = snapshot.reloads_taking_edits() if description["kind"] == "inner" else contextlib.nullcontext()
    with reloads, _timed() if description["is_timed"] else contextlib.nullcontext():
        try:
            if code.co_flags & inspect.CO_COROUTINE:
                _run_coroutine(eval(code, values))
            else:
                exec(code, values)
            value = values.pop(rewrite.VALUE, None)
            if hasattr(type(value), "_ipython_display_"):
                display.display(value)
            elif value is not None:
                return display.encode(*display.format_value(value))
            return b""
        finally:
            if link.is_rank():
                display.show_open_figures()


@functools.lru_cache(maxsize=16)
def _compile(
    text: str, filename: str, flags: int, shows_value: bool, kind: str, own_file: str, rewriter: Any = None
) -> Any:
    # The notebook has compiled this text already, and shown its warnings once.
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(text, filename)
        if shows_value:
            rewrite.keep_last_value(tree)
        if kind == "group":
            rewrite.mark_assignments(tree.body)
        if kind == "inner":
            rewrite.mark_own_targets(tree)
        if own_file:
            rewrite.let_it_read_its_own_file(tree, own_file)
        if rewriter is not None:
            tree.body = rewriter.rewrite(tree.body)
        code = compile(tree, filename, "exec", flags, dont_inherit=True)
        return code if rewriter is None else rewriter.with_hooks(code)


@contextlib.contextmanager
def _timed() -> Iterator[None]:
    """Times the block for `%%time`. IPython's magic would run the cell as a text, and lose its lines and source."""
    before, start = os.times(), time.perf_counter()
    try:
        yield
    finally:
        user, system = os.times().user - before.user, os.times().system - before.system
        print(f"CPU times: user {user:.2f} s, sys: {system:.2f} s, total: {user + system:.2f} s")
        print(f"Wall time: {time.perf_counter() - start:.3f} s")


@functools.cache
def _event_loop() -> Any:
    """One event loop for the rank's life, so that a group's next cell can await what an earlier cell started."""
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
        # Cancelling runs the cell's `finally` blocks, and keeps the cell from resuming under the group's next cell.
        if task.cancel():
            # The cancelled task raises, and it is the interrupt that has to be reported.
            with contextlib.suppress(BaseException):
                loop.run_until_complete(task)
        raise
