"""One line of advice under a cell whose error we know the cure for."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Set
from typing import Any, NamedTuple

from ... import _core
from ...children import left_out
from ...errors import RankError

_FORKED_CUDA = re.compile(
    r"cannot re-initialize CUDA in forked subprocess|CUDA[^\n]*initialization error", re.IGNORECASE
)
_UNDEFINED = re.compile(r"NameError: name '(\w+)' is not defined")


class _DistributedCell(NamedTuple):
    stored: Set[str]
    group: str
    results: list[str]
    background: str
    into: str
    launchers: Set[str]


class Hints:
    """Remembers which distributed cell defined each name, and prints advice after an error such as a `NameError`."""

    def __init__(
        self, namespace: dict[str, Any], has_group: Callable[[str], bool], is_saved: Callable[[str], bool]
    ) -> None:
        self._namespace, self._has_group, self._is_saved = namespace, has_group, is_saved
        self._definers: dict[str, _DistributedCell] = {}
        self._current: _DistributedCell | None = None

    def note_distributed_cell(self, stored: Set[str], options: _core.Options, launchers: Set[str]) -> None:
        results = options.pull + options.gather
        self._current = _DistributedCell(stored, options.group, results, options.background, options.into, launchers)

    def after_cell(self, result: Any) -> None:
        error = getattr(result, "error_in_exec", None)
        if error is not None and (hint := self._hint_for(error)):
            print(f"[distributed] {hint}", file=sys.stderr)
        if (cell := self._current) is not None:
            self._definers.update(dict.fromkeys([*cell.stored, *(cell.results if cell.background else ())], cell))
        self._current = None

    def _hint_for(self, error: BaseException) -> str | None:
        try:
            text = "\n".join(
                f"{type(link).__name__}: {link}" for link in (error, error.__cause__, error.__context__) if link
            )
        except Exception:
            # The error's own `__str__` may raise, and a hint is not worth a second traceback.
            return None
        if _FORKED_CUDA.search(text) and not isinstance(error, RankError):
            return (
                "CUDA cannot be used in a fork of a process that has used it. "
                'Move this code to a %%distributed cell, or use the "spawn" start method, which works with '
                "notebook code here."
            )
        if (found := _UNDEFINED.search(text)) and (
            hint := self._hint_for_undefined(found[1], isinstance(error, RankError))
        ):
            return hint
        return None if isinstance(error, RankError) else left_out.explain(text)

    def _hint_for_undefined(self, name: str, in_ranks: bool) -> str | None:
        current, definer = self._current if in_ranks else None, self._definers.get(name)
        if current is not None and name in current.stored:
            return None
        if name in self._namespace:
            return (
                f"the cell does not visibly use the notebook's `{name}`. Add push={name} to send it."
                if current
                else None
            )
        if self._is_saved(name):
            return f"`{name}` was saved by the ranks of an earlier cell. Bind it with: %distributed recover {name}"
        if definer is None:
            return None
        if name in definer.launchers and not (current and current.group and current.group == definer.group):
            return (
                f"`{name}` was made in the ranks, and belongs to their processes. "
                "To bring back a part of it, such as its model, name that part in pull=."
            )
        if definer.background and name in definer.results:
            return f"`{name}` is a result of a background job. Bind it with: %distributed attach {definer.background}"
        if (job := definer.background or definer.into) and name not in definer.results:
            is_inside = current is not None and current.into == job
            way = f"While that runs, a cell with into={job} pull={name} brings it here."
            return None if is_inside else f"`{name}` exists only in the background job '{job}'. {way}"
        if name in definer.results:
            return f"the cell that was to bring `{name}` back did not succeed."
        if definer.group and self._has_group(definer.group):
            if current is not None and current.group == definer.group:
                return None
            other_way = f"add group={definer.group} to this cell, or " if current else ""
            return (
                f"`{name}` exists only in the ranks of group '{definer.group}'. "
                f"To use it here, {other_way}add pull={name} to a cell of that group."
            )
        keeping = "" if definer.group or (current and current.group) else ", or group=NAME to keep its ranks"
        return (
            f"`{name}` was defined only in the ranks of an earlier cell. "
            f"Add pull={name} to that cell to bring it to the notebook{keeping}."
        )
