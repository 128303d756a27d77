"""Guesses the next distributed cell, so that its ranks can stand by. A wrong guess costs only a cold start."""

from __future__ import annotations

import ast
import contextlib
import functools
import json
import os
import re
import sys
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ... import _core
from ...common.kinds import stage_of
from ...transfer.names import names_in
from ..environment import environment, new_request
from ..text.expansion import unfilled
from . import early_imports

_FRAMEWORKS = ("torch", "jax", "keras", "transformers", "accelerate", "lightning", "pytorch_lightning", "peft", "trl")
_LARGEST_NOTEBOOK = 20 << 20


class Forecast:
    def __init__(self, session: _core.Session, values: Mapping[str, Any]) -> None:
        self._session, self._values = session, values
        self._last_cell: tuple[str, _core.Options, list[str]] | None = None
        self._is_paused = False
        self._acted_on: object = None

    def note_cell(self, line: str, options: _core.Options, imports: list[str]) -> None:
        """Notes the cell that has just run. The session has by itself prepared for a rerun of that cell."""
        self._last_cell, self._is_paused = (line, options, imports), False
        # The cell may have removed the notebook's directory.
        with contextlib.suppress(OSError):
            self._acted_on = self._state(self._options_now(line, options), imports) if imports else None

    def pause(self) -> None:
        """Stops guessing until the next distributed cell."""
        self._is_paused = True

    def after_plain_cell(self) -> None:
        # The guessed cell itself will report whatever is wrong with it.
        with contextlib.suppress(Exception):
            if self._is_paused or (guess := self._guess()) is None:
                return
            options, imports = guess
            can_take_them = options.standby and not (options.background or options.into)
            # Ranks that have expired or failed are not started again for nothing.
            if imports and can_take_them and (state := self._state(options, imports)) != self._acted_on:
                self._acted_on, request = state, new_request(options)
                request.set_standby(imports, early_imports.fingerprint())
                self._session.expect(request)

    def _guess(self) -> tuple[_core.Options, list[str]] | None:
        if self._last_cell is not None:
            line, options, imports = self._last_cell
            return (self._options_now(line, options), early_imports.before_state(options, imports)) if imports else None
        if sys.modules.keys().isdisjoint(_FRAMEWORKS):
            return None
        if (cell := _first_distributed_cell()) is not None:
            line, tree = cell
            names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
            modules, statements = _modules_behind(names, self._values), tree.body
        elif self._session.has_defaults():
            line, statements = "", []
            modules = _modules_behind(self._values, self._values)
            modules = [
                one for one in modules if one.partition(".")[0] in _FRAMEWORKS or early_imports.is_the_users(one)
            ]
        else:
            return None
        options = self._session.parse(line.encode(), unfilled)
        return options, early_imports.leading_imports(options, modules, statements)

    def _options_now(self, line: str, as_run: _core.Options) -> _core.Options:
        """The line's options under the current defaults, unless filling in a field would run the user's code."""
        return as_run if re.search("[{$]", line) else self._session.parse(line.encode(), unfilled)

    @staticmethod
    def _state(options: _core.Options, imports: list[str]) -> object:
        return options.line, imports, environment(), os.getcwd(), list(sys.path), early_imports.fingerprint()


def _modules_behind(names: Iterable[str], values: Mapping[str, Any]) -> list[str]:
    """The modules that a scan of the names would find first, in the scan's order, without pickling anything."""
    reached = [name for name in names if name in values and not name.startswith("_")]
    for name in reached:
        kind = values[name] if issubclass(type(values[name]), type) else type(values[name])
        members = vars(kind).values() if kind.__module__ == "__main__" else [values[name]]
        for function in (one for one in members if type(one) is FunctionType and one.__module__ == "__main__"):
            read = names_in(function.__code__)
            reached += {*read.now, *read.later}.intersection(values).difference(reached)
    in_order = sorted((values[name] for name in values if name in reached), key=stage_of)
    return [one for one in dict.fromkeys(map(_module_of, in_order)) if one in sys.modules and one != "__main__"]


def _module_of(value: Any) -> str:
    if issubclass(type(value), ModuleType):
        return value.__name__
    return (value if issubclass(type(value), type | FunctionType) else type(value)).__module__


def _first_distributed_cell() -> tuple[str, ast.Module] | None:
    """Jupyter's server tells a kernel which file its notebook is saved in."""
    with contextlib.suppress(OSError, ValueError, SyntaxError):
        facts = os.stat(path := os.environ.get("JPY_SESSION_NAME", ""))
        return _read_notebook(path, facts.st_mtime_ns) if facts.st_size <= _LARGEST_NOTEBOOK else None
    return None


@functools.lru_cache(maxsize=1)
def _read_notebook(path: str, _changed_at: int) -> tuple[str, ast.Module] | None:
    for cell in json.loads(Path(path).read_bytes())["cells"]:
        found = re.match(r"\s*%%distributed\b(.*)\n", text := "".join(cell["source"]))
        if cell["cell_type"] == "code" and found and "setup" not in found[1]:
            with warnings.catch_warnings(action="ignore"):
                return found[1], ast.parse(text[found.end() :])
    return None
