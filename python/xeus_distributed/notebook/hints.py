"""One line of advice under a cell whose error we know the cure for."""

from __future__ import annotations

import re
import sys
from typing import Any

from .. import children
from ..errors import RankError

_FORKED_CUDA = re.compile(
    r"cannot re-initialize CUDA in forked subprocess|CUDA[^\n]*initialization error", re.IGNORECASE
)
_UNDEFINED = re.compile(r"NameError: name '(\w+)' is not defined")


class Hints:
    def __init__(self) -> None:
        self.defined_in_ranks: set[str] = set()

    def after_cell(self, result: Any) -> None:
        error = getattr(result, "error_in_exec", None)
        if error is not None and (hint := self._hint_for(error)):
            print(f"[distributed] {hint}", file=sys.stderr)

    def _hint_for(self, error: BaseException) -> str | None:
        try:
            text = "\n".join(
                f"{type(one).__name__}: {one}" for one in (error, error.__cause__, error.__context__) if one
            )
        except Exception:
            return None
        if _FORKED_CUDA.search(text) and not isinstance(error, RankError):
            return (
                "CUDA cannot be used in a fork of a process that has used it. "
                'Move this code to a %%distributed cell, or use the "spawn" start method, which works with '
                "notebook code here."
            )
        if (found := _UNDEFINED.search(text)) and (name := found[1]) in self.defined_in_ranks:
            return (
                f"`{name}` was defined only in the ranks of an earlier cell. "
                f"Add pull={name} to that cell to bring it to the notebook, or group=NAME to keep its ranks."
            )
        return None if isinstance(error, RankError) else children.explain(text)
