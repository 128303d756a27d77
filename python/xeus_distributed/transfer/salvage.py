"""Loads what it can of a parcel in which some value cannot be rebuilt."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

from ..common.private_names import relied_on
from . import rebuild, stored_names
from .header import WEIGHTS
from .parcel import Parcel
from .references import reachable
from .stored_parcel import DamagedSave

# The steps that run a value's own code, each with how many items it takes from the stack.
_STEPS = {pickle.REDUCE: 2, pickle.NEWOBJ: 2, pickle.NEWOBJ_EX: 3, pickle.STACK_GLOBAL: 2, pickle.BUILD: 2}


class _Missing(dict[Any, Any]):
    """Stands for an object that could not be made, and takes whatever the pickle would have put in it."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    extend = append = add = id


@relied_on("Python", "the values after one that cannot be rebuilt are not recovered")
def load(parcel: Parcel, bind: Callable[[str, Any], object]) -> dict[str, str]:
    """Returns the names that were left out, each with the reason."""
    broken: dict[int, tuple[Any, str]] = {}
    problems = {}

    def tolerant(step: Callable[[Any], None], code: bytes) -> Callable[[Any], None]:
        def take_step(unpickler: Any) -> None:
            below, taken = unpickler.stack[: -_STEPS[code]], unpickler.stack[-_STEPS[code] :]
            try:
                step(unpickler)
            except DamagedSave:
                raise
            except (Exception, SystemExit) as error:
                # The value's own code may raise anything. The error is reported for each name that holds the value.
                causes = (broken[id(operand)][1] for operand in taken if id(operand) in broken)
                reason = next(causes, f"{type(error).__name__}: {error}")
                result = taken[0] if code == pickle.BUILD else _Missing()
                unpickler.stack[:] = [*below, result]
                # A call with an object and its state was filling that object in.
                filled = taken[1][:1] if code == pickle.REDUCE and len(taken[1]) == 2 else ()
                broken.update(
                    (id(damaged), (damaged, reason)) for damaged in (result, *filled) if _may_have_hole(damaged)
                )

        return take_step

    def loads(stream: Any, buffers: Iterable[Any]) -> None:
        unpickler = python_unpickler(io.BytesIO(stream), buffers=buffers)
        find_class, steps = unpickler.find_class, python_unpickler.dispatch
        unpickler.find_class = lambda *place: find_class(*stored_names.place_of_first_format(*place))
        unpickler.persistent_load = parcel.referred.__getitem__
        unpickler.dispatch = {**steps, **{code[0]: tolerant(steps[code[0]], code) for code in _STEPS}}
        unpickler.load()

    def receive(name: str, value: Any) -> None:
        if name == WEIGHTS:
            bind(name, {path: tensors for path, tensors in value.items() if not reason_in(tensors)})
        elif reason := reason_in(value):
            problems[name] = f"it could not be rebuilt ({reason})"
        else:
            bind(name, value)

    def reason_in(value: Any) -> str | None:
        return next((broken[address][1] for address in reachable(value, _may_have_hole) if address in broken), None)

    # The unpickler in C cannot go on after an error.
    python_unpickler: Any = pickle._Unpickler
    parcel.load(receive, loads)
    return problems


def _may_have_hole(value: Any) -> bool:
    """Whether a failed step may have left the value incomplete.

    Classes and functions count only if a parcel made them, and a module's globals never do.
    """
    if isinstance(value, type | FunctionType):
        return value in rebuild.received
    is_globals = type(value) is dict and "__name__" in value and ("__builtins__" in value or "__spec__" in value)
    return not is_globals and not isinstance(value, str | bytes | int | float | None | ModuleType)
