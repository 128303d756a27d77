"""A cell's functions and classes in `multiprocessing`'s messages."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from multiprocessing import context, process
from types import CellType, FunctionType, ModuleType
from typing import Any

from ..common.kinds import CachedFunction
from ..common.private_names import relied_on
from ..transfer.pickler import Discard, Pickler, lookup
from ..transfer.rebuild import main_namespace
from . import needed_globals


class CodeReducer:
    """Reduces the code in one message, and adds the globals that the code reads."""

    def __init__(self, was_spawned: bool) -> None:
        self._pickler = Pickler(Discard())
        self._covered: set[str] = set()
        self._is_starting = context.get_spawning_popen() is not None
        is_child = process.parent_process() is not None
        started_by: set[str | None] = {"spawn"}
        # active_children() would reap the children, and so race with the thread that joins them.
        with relied_on("Python", "forked children are sent copies of the globals that they read"):
            children = list(process._children)  # type: ignore[attr-defined]
            started_by = {getattr(child._popen, "method", None) for child in children}
        has_fresh_reader = self._is_starting or bool(started_by & {"spawn", "forkserver"})
        # A fork has all the code and globals that existed before it, and sharing them is why people use fork.
        self._by_name = not has_fresh_reader and not was_spawned and (is_child or "fork" in started_by)
        self._with_globals = has_fresh_reader or not is_child

    def reduce(self, value: Any, own_reducers: dict[type, Any]) -> Any:
        kind, known = type(value), self._pickler.dispatch_table
        is_code = isinstance(value, FunctionType | type | CachedFunction)
        if is_code and self._by_name and lookup(sys.modules.get(value.__module__), value.__qualname__) is value:
            return NotImplemented
        if not is_code and kind is not CellType and not isinstance(value, ModuleType):
            # Functions and classes have parts that only cloudpickle can take apart.
            is_part = kind not in own_reducers and kind in known and kind is not io.TextIOWrapper
            return known[kind](value) if is_part else NotImplemented
        reduced = self._pickler.reducer_override(value)
        if reduced is NotImplemented and kind in known:
            return known[kind](value)
        if not is_code or reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, state, _, _, fill = reduced
        alias, needed = None, None
        if self._with_globals:
            name = value.__qualname__
            alias = name if main_namespace().get(name) is value else None
            needed = needed_globals.pack(self._pickler.findings, self._covered, self._is_starting)
        return make, arguments, (fill, state, alias, needed), None, None, _fill


def _fill(target: Any, state: tuple[Callable[[Any, Any], None], Any, str | None, needed_globals.Packed | None]) -> None:
    fill, contents, alias, needed = state
    fill(target, contents)
    if alias is not None:
        main_namespace().setdefault(alias, target)
    if needed is not None:
        needed_globals.unpack(needed)
