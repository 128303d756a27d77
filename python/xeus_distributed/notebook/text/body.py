"""A cell's text, checked and analysed before anything starts."""

from __future__ import annotations
import __future__

import ast
import dataclasses
import functools
import inspect
import io
import operator
import re
import tokenize
from typing import Any

from IPython.core.error import UsageError
from IPython.core.inputtransformer2 import leading_indent

from ... import _core
from ...common.import_statements import imported_by, imports_in
from ...transfer import sources
from ...transfer.names import Usage, analyse
from ..standby import early_imports
from . import stray_options

_FIRST_LINE = "# %%distributed\n"
_FUTURE_FLAGS = functools.reduce(
    operator.or_,
    (getattr(__future__, name).compiler_flag for name in __future__.all_feature_names if name != "nested_scopes"),
)


@dataclasses.dataclass(frozen=True)
class Body:
    """The code of a distributed cell, parsed, with the names that it uses and the modules that it imports."""

    text: str
    """The code to run. Its first line stands for the magic's, if there is one, so that line numbers are the cell's."""
    typed: str
    label: str
    tree: ast.Module
    flags: int
    usage: Usage
    shows_value: bool
    ipython_line: int
    """The first line that has IPython's own syntax, or 0."""
    is_timed: bool
    imports: list[str]
    leading_imports: list[str]
    all_imports: list[str]
    """Every import of the cell, in its functions too."""
    is_call: bool = False
    """Whether the cell stands for a call of a `@distributed` function, whose output is among its caller's."""

    @property
    def futures(self) -> list[str]:
        return [name for name in __future__.all_feature_names if self.flags & getattr(__future__, name).compiler_flag]

    @functools.cached_property
    def source(self) -> sources.Source:
        return sources.Source(sources.file_of(self.text), self.label, self.text)


class BodyReader:
    """Turns a cell's text into a `Body`, or raises the error that the user should see."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._last: tuple[tuple[str, int, str], Body] | None = None
        """The last cell's key and body, since people often run one cell again and again."""

    def read(self, cell: str, may_be_empty: bool = False, has_magic_line: bool = True) -> Body:
        if len(cell) > _core.CELL_LIMIT:
            raise UsageError(
                f"the cell is longer than {_core.format_bytes(_core.CELL_LIMIT)}; keep data in a variable or a file"
            )
        key = cell, self._shell.compile.flags & _FUTURE_FLAGS, _FIRST_LINE if has_magic_line else ""
        if self._last is not None and self._last[0] == key:
            return dataclasses.replace(self._last[1], label=current_label())
        body = _analysed(*key, self._shell, may_be_empty)
        # Only the analysis of a cell that defines functions depends on the notebook's names.
        self._last = (key, body) if body.tree.body and not body.usage.of_functions else None
        return body


def _analysed(cell: str, futures: int, first_line: str, shell: Any, may_be_empty: bool) -> Body:
    lines = re.sub(r"\r\n?", "\n", cell).splitlines(keepends=True)
    typed = "".join(lines if _starts_at_margin(lines) else leading_indent(lines))
    typed, timers = re.subn(r"\A((?:[ \t]*(?:#.*)?\n)*)(%%time\b[ \t]*)$", r"\1# \2", typed, flags=re.MULTILINE)
    text = first_line + typed
    label = current_label()
    flags = futures | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        text, tree, ipython_line = _parse(first_line, typed, label, shell)
        flags |= compile(tree, label, "exec", flags, dont_inherit=True).co_flags & _FUTURE_FLAGS
        if not tree.body and not may_be_empty:
            raise UsageError("the cell has no code below its %%distributed line")
        usage = analyse(tree, flags, shell.user_ns.keys())
        return Body(
            text,
            cell,
            label,
            tree,
            flags,
            usage,
            not _ends_with_semicolon(text),
            ipython_line,
            bool(timers),
            list(imports_in(tree.body)),
            early_imports.modules_at_top(tree.body),
            [name for node in ast.walk(tree) for name in imported_by(node, "")],
        )
    except SyntaxError as error:
        stray_options.refuse_in_place_of(error, text)
        raise _marked_for_shell(error, text) from None
    except (RecursionError, MemoryError):
        raise UsageError("the cell is nested too deeply to compile") from None


def with_results(body: Body, options: _core.Options, shell: Any) -> Body:
    """The body, with its usage extended by the expressions in `pull=` and `gather=`, as if they ended the cell."""
    if not (expressions := options.expressions):
        return body
    statements = list(body.tree.body)
    for name, text in expressions.items():
        try:
            compile(text, "<option>", "eval")
            statements += ast.parse(f"({text})" if options.into else f"{name} = ({text})").body
        except (SyntaxError, RecursionError, MemoryError) as error:
            raise UsageError(
                f"{name}={text} is no expression ({getattr(error, 'msg', 'it is nested too deeply')}); "
                "put one that has blanks outside its brackets in quotes"
            ) from None
    return dataclasses.replace(body, usage=analyse(ast.Module(statements, []), body.flags, shell.user_ns.keys()))


def _parse(first_line: str, typed: str, label: str, shell: Any) -> tuple[str, ast.Module, int]:
    """The Python text, its tree and the first line with IPython's syntax. Plain Python skips IPython's transformer."""
    try:
        return first_line + typed, ast.parse(first_line + typed, label), 0
    except SyntaxError as error:
        ipython_line = error.lineno or 1
    # The transformer drops empty lines at the top, and finds a cell magic only on the first line.
    top = re.match(r"(?:[ \t]*(?:#.*)?\n)*", typed)[0]  # type: ignore[index]
    transformed = shell.input_transformer_manager.transform_cell(typed.removeprefix(top))
    if re.match(r"%%distributed\b", typed.removeprefix(top)):
        raise UsageError("the cell has a second %%distributed line")
    text = first_line + top + transformed
    return text, ast.parse(text, label), ipython_line


def _starts_at_margin(lines: list[str]) -> bool:
    first = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    return not first.startswith((" ", "\t"))


def current_label() -> str:
    frame: Any = inspect.currentframe()
    while frame is not None:
        if label := sources.label_of_own_cell(frame.f_code.co_filename):
            return label
        frame = frame.f_back
    return "Cell"


def _ends_with_semicolon(text: str) -> bool:
    if ";" not in text:
        return False
    tokens = [
        token
        for token in tokenize.generate_tokens(io.StringIO(text).readline)
        if token.string.strip() and token.type != tokenize.COMMENT
    ]
    return tokens[-1].string == ";"


def _marked_for_shell(error: SyntaxError, text: str) -> Exception:
    """Gives the error its line's text, and the mark by which the shell hides our frames above it."""
    lines = text.split("\n")
    line = lines[error.lineno - 1] if error.lineno and error.lineno <= len(lines) else ""
    error.text = line
    vars(error)["is_in_distributed_cell"] = True
    return error
