"""`%distributed auto`: every cell runs on the ranks."""

from __future__ import annotations

import ast
import re
from typing import Any

from IPython.core.error import UsageError

_CALL = "get_ipython()._xeus_distributed.run_automatic_cell()"
_FOR_THE_NOTEBOOK = re.compile(r"\s*(#.*|[!?].*|%(?!time).*|[\w.]+\?+\s*)?")


class Automatic:
    """Replaces a plain cell's code by a call that runs the cell on the ranks.

    It is an AST transformer, since IPython runs text transformers before it is known whose cell is running.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self.cell = ""
        self._is_due = False

    def run_command(self, words: list[str]) -> str:
        if words not in ([], ["on"], ["off"]):
            raise UsageError("write %distributed auto on, or %distributed auto off")
        transformers = self._shell.ast_transformers
        if words:
            transformers[:] = [other for other in transformers if other is not self]
        if words == ["on"]:
            transformers.append(self)
        return (
            "Every cell now runs on the ranks, until %distributed auto off."
            if self in transformers
            else "Cells run in the notebook."
        )

    def takes(self, info: Any) -> bool:
        """Whether this cell goes to the ranks. An unstored cell does not, since it is the front end's own code."""
        text = self.cell = info.raw_cell
        self._is_due = (
            self in self._shell.ast_transformers
            and info.store_history
            and not re.search(r"^\s*(%%(?!time\b)|%distributed\b)", text, re.MULTILINE)
            and not all(map(_FOR_THE_NOTEBOOK.fullmatch, text.splitlines()))
        )
        return self._is_due

    def visit(self, tree: ast.Module) -> ast.Module:
        is_due, self._is_due = self._is_due, False
        return ast.parse(_CALL) if is_due else tree
