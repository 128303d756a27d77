"""Makes `multiprocessing` work with code from cells under spawn and forkserver, in the notebook and in ranks.

Such a child normally imports its parent's script again. Here there is none, or it would run the cell twice,
so code goes by value instead. Only `multiprocessing`'s own pickler changes; `pickle` stays as it is.
"""

from __future__ import annotations

import functools
import sys
from types import FunctionType
from typing import Any

from ..common import snapshot
from ..common.import_hooks import when_imported
from ..common.kinds import CachedFunction

_installed = False
_was_spawned = False


def install() -> None:
    global _installed
    if not _installed:
        _installed = True
        when_imported("multiprocessing.spawn", _skip_main_module)
        when_imported("multiprocessing.reduction", _send_code_by_value)


def _skip_main_module(spawn: Any) -> None:
    original = spawn.get_preparation_data

    @functools.wraps(original)
    def get_preparation_data(name: str) -> dict[str, Any]:
        # The original reads `__spec__`, which IPython's %reset deletes.
        vars(sys.modules["__main__"]).setdefault("__spec__", None)
        data = {key: value for key, value in original(name).items() if not key.startswith("init_main_from")}
        return {**data, "xeus_distributed": _ChildSetup()}

    spawn.get_preparation_data = get_preparation_data


class _ChildSetup:
    """Sets a spawned child up as the child unpickles its preparation data."""

    def __reduce__(self) -> Any:
        return _set_up_child, snapshot.in_use()


def _set_up_child(modules: str, list_of_writes: str) -> None:
    from ..common.streams import use_line_writers
    from ..transfer.sources import let_inspect_find_classes

    global _was_spawned
    _was_spawned = True
    snapshot.use(modules, list_of_writes, is_quiet=True)
    use_line_writers("backslashreplace")
    let_inspect_find_classes()
    install()


def _send_code_by_value(reduction: Any) -> None:
    def reducer_override(pickler: Any, value: Any) -> Any:
        reducer = vars(pickler).get("_cell_code")
        if reducer is None:
            # Most messages hold no code from a cell, and should not pay for a `CodeReducer`.
            if not _may_be_cell_code(value):
                return NotImplemented
            from .code import CodeReducer

            reducer = pickler._cell_code = CodeReducer(_was_spawned)
        return reducer.reduce(value, pickler.dispatch_table)

    reduction.ForkingPickler.reducer_override = reducer_override


def _may_be_cell_code(value: Any) -> bool:
    if isinstance(value, FunctionType | type):
        return (
            value.__module__ == "__main__"
            or "<" in value.__qualname__
            or getattr(value, "__globals__", None) is vars(sys.modules["__main__"])
        )
    return type(value) is CachedFunction and value.__module__ == "__main__"
