"""A cell's text, checked and analysed before anything starts."""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import io
import operator
import re
import tokenize
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError
from IPython.core.inputtransformer2 import leading_indent

from .. import _core
from ..transfer import sources
from ..transfer.names import Usage, analyse

_FUTURE_FLAGS = functools.reduce(
    operator.or_,
    (getattr(__future__, name).compiler_flag for name in __future__.all_feature_names if name != "nested_scopes"),
)


@dataclass(frozen=True)
class Body:
    text: str
    """Its first line stands for the magic's, so that line numbers are the cell's own."""
    label: str
    tree: ast.Module
    flags: int
    usage: Usage
    shows_value: bool

    @property
    def futures(self) -> list[str]:
        return [name for name in __future__.all_feature_names if self.flags & getattr(__future__, name).compiler_flag]


def read(cell: str, shell: Any) -> Body:
    if len(cell) > _core.CELL_LIMIT:
        raise UsageError(
            f"the cell is longer than {_core.format_bytes(_core.CELL_LIMIT)}; keep data in a variable or a file"
        )
    lines = re.sub(r"\r\n?", "\n", cell).splitlines(keepends=True)
    text = "# %%distributed\n" + "".join(lines if _starts_at_margin(lines) else leading_indent(lines))
    label = _current_label()
    flags = shell.compile.flags & _FUTURE_FLAGS | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        tree = ast.parse(text, label)
        flags |= compile(tree, label, "exec", flags, dont_inherit=True).co_flags & _FUTURE_FLAGS
        if not tree.body:
            raise UsageError("the cell has no code below its %%distributed line")
        return Body(text, label, tree, flags, analyse(tree, flags), not _ends_with_semicolon(text))
    except SyntaxError as error:
        raise _explain(error, text) from None
    except (RecursionError, MemoryError):
        raise UsageError("the cell is nested too deeply to compile") from None


def _starts_at_margin(lines: list[str]) -> bool:
    first = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    return not first.startswith((" ", "\t"))


def _current_label() -> str:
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


def _explain(error: SyntaxError, text: str) -> Exception:
    lines = text.split("\n")
    line = lines[error.lineno - 1] if error.lineno and error.lineno <= len(lines) else ""
    if re.match(r"\s*([\w.][\w.,\s]*=\s*)?[!%]|\s*\?|\s*[\w.]+\?\??\s*$", line):
        return UsageError(
            f"line {error.lineno}: `{line.strip()}` is IPython syntax, and ranks run plain Python; "
            "move it to a cell of its own"
        )
    error.text = line
    vars(error)["is_in_distributed_cell"] = True
    return error
