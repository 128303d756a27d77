"""Runs a split cell's text as IPython runs a plain cell's."""

from __future__ import annotations

import ast
import contextlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError

from ... import _core
from ...transfer import sources
from ..text import stray_options
from ..text.body import Body

_AWAITS = (
    "a split cell cannot have top-level await; in a plain cell, put the code under `with xeus_distributed.split():`"
)


def execute(
    shell: Any, options: _core.Options, body: Body, splitting: Callable[[], contextlib.AbstractContextManager[None]]
) -> BaseException | None:
    """Returns the cell's error, with a traceback that starts in the cell."""
    stray_options.check(options, body.text, body.tree, ())
    sources.remember(body.source)
    sources.relabel(body.source)
    # Reading the body has shown its warnings once.
    with warnings.catch_warnings(action="ignore"):
        statements = shell.transform_ast(ast.parse(body.text, body.source.filename)).body
        shown = statements[-1:] if body.shows_value and isinstance(statements[-1], ast.Expr) else []
        parts: list[tuple[Any, str]] = [
            (ast.Module(statements[: len(statements) - len(shown)], []), "exec"),
            (ast.Interactive(shown), "single"),
        ]
        codes = [compile(tree, body.source.filename, mode, body.flags, dont_inherit=True) for tree, mode in parts]
    if any(code.co_flags & inspect.CO_COROUTINE for code in codes):
        raise UsageError(_AWAITS)
    raised: BaseException | None = None
    try:
        with splitting():
            try:
                if body.is_timed:
                    shell.displayhook(shell.run_cell_magic("time", "", body.text))
                for code in [] if body.is_timed else codes:
                    exec(code, shell.user_global_ns, shell.user_ns)
            except BaseException as error:
                raised = error
                raise
    except BaseException as error:
        if error is not raised:
            raise
        return error.with_traceback(_from_the_cell(error))
    return None


def _from_the_cell(error: BaseException) -> Any:
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    return trace
