"""Adds `%%distributed` and `%distributed` to a shell."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from IPython.core.magic import no_var_expand

from ... import _core, children
from ...common import notices
from ...transfer import sources
from ..left_out import LeftOut
from ..text.expansion import expander
from . import commands, completion
from .first_line import join_continued, move_magic_to_top
from .kernel_state import KernelState

_ASKS_FOR_HELP = ("--help", "-h", "help")

_CELL_HELP = f"""Run this cell on several processes, as if the notebook so far and the cell were one torchrun script.

    %%distributed nprocs=2 init=auto pull=model

The names that the cell uses are sent to the ranks, where `rank`, `local_rank` and `world_size` are defined.
Options, with their defaults in brackets:

{_core.option_help()}"""

_LINE_HELP = f"""Look after the ranks of `%%distributed` cells.

{commands.describe()}

The options of a cell, with their defaults in brackets:

{_core.option_help()}"""


def install(shell: Any) -> None:
    """Registers the magics. A second call only takes the names back from another extension."""
    magics = vars(shell).get("_xeus_distributed")
    if magics is None:
        magics = shell._xeus_distributed = Magics(shell)
    for kind, function in (("cell", magics.cell_magic), ("line", magics.line_magic)):
        other = shell.magics_manager.magics[kind].get("distributed")
        if other not in (None, function):
            name = "%%distributed" if kind == "cell" else "%distributed"
            owner = getattr(other, "__module__", None) or "another extension"
            print(f"[distributed] {name} belonged to {owner}; xeus_distributed has taken it over", file=sys.stderr)
        shell.magics_manager.magics[kind]["distributed"] = function


def _without_launcher_frames(show: Callable[..., None]) -> Callable[..., None]:
    """Hides the frames that IPython shows above a SyntaxError from running code, which for a cell's body are ours."""

    def showsyntaxerror(filename: str | None = None, running_compiled_code: bool = False) -> None:
        show(filename, running_compiled_code and not hasattr(sys.exception(), "is_in_distributed_cell"))

    return showsyntaxerror


def _label_of(shell: Any, filename: str) -> str | None:
    # IPython 7 does not remember which cell a file is.
    format_name = getattr(shell.compile, "format_code_name", lambda _: None)
    return " ".join(parts) if (parts := format_name(filename)) else None


class Magics:
    """The two magics of one shell. Making it also installs our completion and our other hooks in that shell."""

    def __init__(self, shell: Any) -> None:
        state = self.state = KernelState(shell)

        @no_var_expand  # type: ignore[untyped-decorator]
        def cell_magic(line: str, cell: str) -> None:
            __tracebackhide__ = True
            if line.strip() in _ASKS_FOR_HELP:
                return print(_CELL_HELP)
            try:
                with self.state.plain_errors():
                    error = state.run_cell(*join_continued(line, cell))
            except LeftOut as refusal:
                return notices.say(str(refusal))
            if error is not None:
                raise error

        @no_var_expand  # type: ignore[untyped-decorator]
        def line_magic(line: str) -> None:
            if line.strip() in _ASKS_FOR_HELP:
                return print(_LINE_HELP)
            with self.state.plain_errors(), expander(shell) as expand:
                error = commands.run(state, line, expand)
            if error is not None:
                raise error

        cell_magic.__doc__, line_magic.__doc__ = _CELL_HELP, _LINE_HELP
        self.cell_magic, self.line_magic = cell_magic, line_magic
        sources.label_own_cells_with(functools.partial(_label_of, shell))
        shell.input_transformers_cleanup.append(move_magic_to_top)
        shell.showsyntaxerror = _without_launcher_frames(shell.showsyntaxerror)
        shell.debugger = state.post_mortem.in_place_of(shell.debugger, lambda: line_magic("debug"))
        completion.install(shell, state.names_in_ranks)
        children.install()

    def run_automatic_cell(self) -> None:
        with self.state.plain_errors():
            error = self.state.run_cell("", self.state.automatic.cell, has_magic_line=False)
        if error is not None:
            raise error
