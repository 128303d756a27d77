"""Runs a split cell's text as IPython runs a plain cell's."""

from __future__ import annotations

import ast
import contextlib
import inspect
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any

from IPython.core.error import UsageError

from ... import _core
from ...resuming.errors import ResumeError
from ...transfer import sources
from ..text import stray_options
from ..text.body import Body

_AWAITS = (
    "a split cell cannot have top-level await; in a plain cell, put the code under `with xeus_distributed.split():`"
)


def execute(
    shell: Any, options: _core.Options, body: Body, splitting: Callable[[], contextlib.AbstractContextManager[Any]]
) -> BaseException | None:
    """Returns the cell's error, with a traceback that starts in the cell."""
    stray_options.check(options, body.text, body.tree, ())
    sources.remember(body.source)
    sources.relabel(body.source)
    codes = _compiled(shell, body, None)
    if any(code.co_flags & inspect.CO_COROUTINE for code in codes):
        raise UsageError(_AWAITS)
    raised: BaseException | None = None
    try:
        with splitting() as course:
            try:
                if course is not None:
                    codes = _compiled(shell, body, course.rewriter(body.source.filename))
                with contextlib.nullcontext() if course is None else course.running():
                    _run(shell, body, codes, is_rewritten=course is not None)
            except BaseException as error:
                raised = error
                raise
    except BaseException as error:
        if error is not raised:
            raise
        if isinstance(error, ResumeError):
            raise UsageError(str(error)) from None
        return error.with_traceback(_from_the_cell(error))
    return None


def _compiled(shell: Any, body: Body, rewriter: Any) -> list[CodeType]:
    """The cell's statements, and then its last expression if that is shown."""
    # Reading the body has shown its warnings once.
    with warnings.catch_warnings(action="ignore"):
        statements = shell.transform_ast(ast.parse(body.text, body.source.filename)).body
        statements = statements if rewriter is None else rewriter.rewrite(statements)
        shown = statements[-1:] if body.shows_value and isinstance(statements[-1], ast.Expr) else []
        parts: list[tuple[Any, str]] = [
            (ast.Module(statements[: len(statements) - len(shown)], []), "exec"),
            (ast.Interactive(shown), "single"),
        ]
        codes = [compile(tree, body.source.filename, mode, body.flags, dont_inherit=True) for tree, mode in parts]
    return codes if rewriter is None else list(map(rewriter.with_hooks, codes))


def _run(shell: Any, body: Body, codes: list[CodeType], is_rewritten: bool) -> None:
    def run() -> None:
        for code in codes:
            exec(code, shell.user_global_ns, shell.user_ns)

    if not body.is_timed:
        run()
    elif is_rewritten:
        shell.find_line_magic("time")("run()", local_ns={"run": run})
    else:
        shell.displayhook(shell.run_cell_magic("time", "", body.text))


def _from_the_cell(error: BaseException) -> Any:
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    return trace
