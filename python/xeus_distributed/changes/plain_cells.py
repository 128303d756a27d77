"""The notebook's plain cells. This is the only module that turns their text into code."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import re
import shlex
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from ..common.import_statements import imports_in

_MAGICS_THAT_RUN_CODE = {"time", "timeit", "capture", "prun"}


class PlainCell:
    """One cell that ran in the notebook itself. Its text is parsed only when someone asks for its code."""

    def __init__(self, text: str, serial: int, transform: Callable[[str], str]) -> None:
        self.text, self.serial, self._transform = text, serial, transform
        self.stopped_at = sys.maxsize
        """The first line that has not run to its end."""

    @functools.cached_property
    def statements(self) -> list[ast.stmt]:
        """The cell's code, with the code that it gives to `%%time`, `%run` or `exec` in place of those calls."""
        # A mistyped cell can make IPython's transformer raise almost anything.
        with contextlib.suppress(Exception):
            return [inner for outer in parse(self._transform(self.text)).body for inner in _unwrapped(outer)]
        return []

    @functools.cached_property
    def imports(self) -> list[str]:
        """The modules that the cell's top level imports, with every imported name that may be a submodule."""
        return list(imports_in(self.statements))


class PlainCells:
    """Keeps each cell's text as it runs. IPython's history would not do, since `%reset` empties it."""

    def __init__(self, namespace: dict[str, Any], transform: Callable[[str], str], earlier: Iterable[str]) -> None:
        """`transform` turns IPython's syntax into Python. The last of the `earlier` cells is still running."""
        self.namespace, self._transform = namespace, transform
        self.early = [PlainCell(text, serial, transform) for serial, text in enumerate(earlier, 1)]
        """The cells that began before the extension was loaded."""
        self.all = list(self.early)
        self.typed = [cell.text for cell in self.early]
        """The text of every cell so far, distributed ones too."""
        self._is_running = bool(self.all)

    def begin(self, text: str) -> None:
        self.all.append(PlainCell(text, len(self.all) + 1, self._transform))
        self._is_running = True

    def end(self, error: BaseException | None) -> PlainCell | None:
        """Returns the cell that has ended, if it was a plain one."""
        if not self._is_running:
            return None
        self._is_running = False
        frames = None if error is None else traceback.walk_tb(error.__traceback__)
        self.all[-1].stopped_at = sys.maxsize if frames is None else self._line_in(frames)
        return self.all[-1]

    def running(self) -> PlainCell | None:
        """The cell that is still running, as far as it has come."""
        if not self._is_running:
            return None
        self.all[-1].stopped_at = self._line_in(reversed(list(traceback.walk_stack(inspect.currentframe()))))
        return self.all[-1]

    def _line_in(self, frames: Iterable[tuple[FrameType, int]]) -> int:
        lines = (
            line for frame, line in frames if frame.f_globals is self.namespace and frame.f_code.co_name == "<module>"
        )
        return next(lines, 0)


def parse(text: str | bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def _unwrapped(statement: ast.stmt) -> list[ast.stmt]:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function), args=arguments)):
            texts = [
                argument.value
                for argument in arguments
                if isinstance(argument, ast.Constant) and isinstance(argument.value, str)
            ]
            with contextlib.suppress(SyntaxError, ValueError, OSError, StopIteration):
                if texts and (tree := _code_given_to(function, texts)) is not None:
                    for node in ast.walk(tree):
                        vars(node).update(lineno=statement.lineno, end_lineno=statement.end_lineno)
                    return tree.body
    return [statement]


def _code_given_to(function: str, texts: list[str]) -> ast.Module | None:
    if function == "run_line_magic" and texts[0] == "run":
        script = next(word for word in shlex.split(texts[-1]) if not word.startswith("-"))
        return parse(Path(script if script.endswith(".py") else f"{script}.py").read_bytes())
    if function == "exec" or (function in ("run_line_magic", "run_cell_magic") and texts[0] in _MAGICS_THAT_RUN_CODE):
        return parse(re.sub(r"(?m)^(\s*)[%!].*", r"\1pass", texts[-1]))
    return None
