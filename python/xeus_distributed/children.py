"""Makes `multiprocessing` work with code from cells under spawn and forkserver, in the notebook and in ranks.

Such a child normally imports its parent's script again. Here there is none, or it would run the cell twice,
so code goes by value instead. Only `multiprocessing`'s own pickler changes; `pickle` stays as it is.
"""

from __future__ import annotations

import functools
import io
import sys
from types import CellType, FunctionType, ModuleType
from typing import Any

from .import_hooks import when_imported

_Globals = tuple[list[str], list[str], bytes, list[Any]]
"""Their names, the modules behind them, their pickle, and the queues and pipes among them."""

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
        # It reads this, and IPython's %reset deletes it.
        vars(sys.modules["__main__"]).setdefault("__spec__", None)
        data = {key: value for key, value in original(name).items() if not key.startswith("init_main_from")}
        return {**data, "xeus_distributed": _ChildSetup()}

    spawn.get_preparation_data = get_preparation_data


class _ChildSetup:
    def __reduce__(self) -> Any:
        return _set_up_child, ()


def _set_up_child() -> None:
    from .streams import use_line_writers
    from .transfer.sources import let_inspect_find_classes

    global _was_spawned
    _was_spawned = True
    use_line_writers("backslashreplace")
    let_inspect_find_classes()
    install()


def _send_code_by_value(reduction: Any) -> None:
    def reducer_override(pickler: Any, value: Any) -> Any:
        reducer = vars(pickler).get("_cell_code")
        if reducer is None:
            # Most messages hold no code from a cell, and should not pay for this.
            if not _may_be_cell_code(value):
                return NotImplemented
            reducer = pickler._cell_code = _CodeReducer()
        return reducer.reduce(value, pickler.dispatch_table)

    reduction.ForkingPickler.reducer_override = reducer_override


def _may_be_cell_code(value: Any) -> bool:
    if isinstance(value, FunctionType | type):
        return (
            value.__module__ == "__main__"
            or "<" in value.__qualname__
            or getattr(value, "__globals__", None) is vars(sys.modules["__main__"])
        )
    return isinstance(value, functools._lru_cache_wrapper) and value.__module__ == "__main__"


class _CodeReducer:
    """Reduces the code in one message, and adds the globals that it reads."""

    def __init__(self) -> None:
        from multiprocessing import context, process

        from .transfer.pickler import Discard, Pickler

        self._pickler = Pickler(Discard())
        self._covered: set[str] = set()
        # Not active_children(), which reaps, and would race with the thread that joins them.
        started_by = {getattr(child._popen, "method", None) for child in list(process._children)}  # type: ignore[attr-defined]
        is_child = process.parent_process() is not None
        self._is_starting = context.get_spawning_popen() is not None
        has_fresh_reader = self._is_starting or bool(started_by & {"spawn", "forkserver"})
        # A fork has all the code and globals that existed before it, and sharing them is why people use fork.
        self._by_name = not has_fresh_reader and not _was_spawned and (is_child or "fork" in started_by)
        self._with_globals = has_fresh_reader or not is_child

    def reduce(self, value: Any, own_reducers: dict[type, Any]) -> Any:
        from .transfer.pickler import lookup

        kind = type(value)
        is_code = isinstance(value, FunctionType | type | functools._lru_cache_wrapper)
        if is_code and self._by_name and lookup(sys.modules.get(value.__module__), value.__qualname__) is value:
            return NotImplemented
        if not is_code and kind is not CellType and not isinstance(value, ModuleType):
            # The parts of functions and classes that only cloudpickle can take apart.
            known = self._pickler.dispatch_table
            return (
                known[kind](value)
                if kind not in own_reducers and kind in known and kind is not io.TextIOWrapper
                else NotImplemented
            )
        reduced = self._pickler.reducer_override(value)
        if reduced is NotImplemented and kind in self._pickler.dispatch_table:
            return self._pickler.dispatch_table[kind](value)
        if not is_code or reduced is NotImplemented or len(reduced) < 6:
            return reduced
        make, arguments, state, _, _, fill = reduced
        name = value.__qualname__
        alias = name if vars(sys.modules["__main__"]).get(name) is value else None
        return (
            make,
            arguments,
            (fill, state, alias if self._with_globals else None, self._new_globals()),
            None,
            None,
            _fill,
        )

    def _new_globals(self) -> _Globals | None:
        from .transfer import parcel, survey
        from .transfer.pickler import Pickler

        findings = self._pickler.findings
        namespace = vars(sys.modules["__main__"])
        wanted = [
            *findings.needs,
            *(name for name in findings.annotations if survey.is_annotation(namespace.get(name))),
        ]
        wanted = [name for name in wanted if name in namespace and name not in self._covered]
        if not self._with_globals or not wanted:
            return None
        # One that cannot be pickled is left out: an initializer may be about to assign it.
        surveys = survey.survey_closure(
            namespace,
            [survey.Want(name, False, self._covered) for name in wanted],
            measure=functools.partial(survey.survey, with_channels=self._is_starting),
        )
        self._covered = self._covered | {*wanted, *surveys}
        stream = io.BytesIO()
        pickler = Pickler(stream)
        pickler.channels = []
        pickler.dump(parcel.named({name: namespace[name] for name in surveys}))
        return (
            list(surveys),
            survey.imports_of(surveys.values(), findings.attributes),
            stream.getvalue(),
            pickler.channels,
        )


def _fill(target: Any, state: tuple[Any, Any, str | None, _Globals | None]) -> None:
    """Globals that the child already has are kept, as in a fork, so a worker's own state survives the next task."""
    from .transfer import parcel, rebuild

    fill, contents, alias, needed = state
    fill(target, contents)
    namespace = vars(sys.modules["__main__"])
    if alias is not None:
        namespace.setdefault(alias, target)
    if needed is not None and not namespace.keys() >= set(needed[0]):
        names, imports, stream, rebuild.channels[:] = needed
        parcel.import_submodules(imports)
        parcel.load_named(stream, (), names, namespace.setdefault)
