"""Guesses the next distributed cell, so that its templates are ready. A wrong guess costs only a cold start."""

from __future__ import annotations

import ast
import contextlib
import functools
import json
import os
import re
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ... import _core
from ..environment import environment, new_request
from ..text.expansion import filled_from_names
from . import early_imports
from .following import NotebookImports

_FRAMEWORKS = ("torch", "jax", "keras", "transformers", "accelerate", "lightning", "pytorch_lightning", "peft", "trl")
_LARGEST_NOTEBOOK = 20 << 20


class Forecast:
    """Has the session start templates for the likely next cell: the last one again, or the saved notebook's first."""

    def __init__(self, session: _core.Session, imports: NotebookImports, namespace: Mapping[str, Any]) -> None:
        self._session, self._imports = session, imports
        self._expand = functools.partial(filled_from_names, namespace)
        self._last_cell: tuple[str, _core.Options, list[str]] | None = None
        self._is_paused = False
        self._acted_on: object = None

    def note_cell(self, line: str, options: _core.Options, imports: list[str] | None) -> None:
        """Prepares for a rerun of the cell that has just run. `imports` is None if the cell used no templates."""
        if imports is not None:
            self._last_cell, self._is_paused, self._acted_on = (line, options, imports), False, None
            # A group's later cells need no template, and a background job's ranks may still be waiting for theirs.
            if not (options.group or options.background):
                self.after_plain_cell()

    def pause(self) -> None:
        """Stops guessing until the next distributed cell."""
        self._is_paused = True
        self._imports.start_afresh()

    def after_plain_cell(self) -> None:
        # The guessed cell itself will report whatever is wrong with it.
        with contextlib.suppress(Exception):
            if self._is_paused or (guess := self._guess()) is None:
                return
            options, wanted = guess
            followed = self._imports.for_cell(wanted)
            conditions = self._imports.conditions(options)
            state = options.line, wanted, followed, conditions, environment(), os.getcwd(), list(sys.path)
            can_use_them = options.standby and not options.into and not self._session.has_group(options.group)
            # Templates that have expired are not started again for nothing.
            if can_use_them and (wanted or followed) and state != self._acted_on:
                self._acted_on, request = state, new_request(options, conditions)
                request.set_imports(followed, wanted, "")
                self._session.expect(request)

    def _guess(self) -> tuple[_core.Options, list[str]] | None:
        if self._last_cell is not None:
            line, options, imports = self._last_cell
            # Filling in a field again would run the user's code, and the line lacks what accelerate's file has set.
            if not options.accelerate and not re.search("[{$]", line):
                options = self._session.parse(line.encode(), self._expand)
            return options, early_imports.before_state(options, imports)
        if sys.modules.keys().isdisjoint(_FRAMEWORKS):
            return None
        if (cell := _first_distributed_cell()) is None and not self._session.has_defaults():
            return None
        line, statements = ("", []) if cell is None else (cell[0], cell[1].body)
        options = self._session.parse(line.encode(), self._expand)
        return options, early_imports.leading_imports(options, [], statements)


def _first_distributed_cell() -> tuple[str, ast.Module] | None:
    """Jupyter's server tells a kernel which file its notebook is saved in."""
    with contextlib.suppress(OSError, ValueError, SyntaxError):
        status = os.stat(path := os.environ.get("JPY_SESSION_NAME", ""))
        return _read_notebook(path, status.st_mtime_ns) if status.st_size <= _LARGEST_NOTEBOOK else None
    return None


@functools.lru_cache(maxsize=1)
def _read_notebook(path: str, _changed_at: int) -> tuple[str, ast.Module] | None:
    for cell in json.loads(Path(path).read_bytes())["cells"]:
        found = re.match(r"\s*%%distributed\b(.*)\n", text := "".join(cell["source"]))
        if cell["cell_type"] == "code" and found and "setup" not in found[1]:
            with warnings.catch_warnings(action="ignore"):
                return found[1], ast.parse(text[found.end() :])
    return None
