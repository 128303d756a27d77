"""The names that a cell inside a job sees besides the job's own: the notebook's, and the training function's."""

from __future__ import annotations

import contextlib
import inspect
import traceback
from collections.abc import Iterator, Set
from typing import Any

from .. import _core
from ..cell_format import Description
from ..transfer import parcel
from . import link
from .gpu_names import with_own_gpu

_ABSENT = object()


class InnerNames:
    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self._lent: dict[str, Any] = {}
        """What the notebook sent for earlier inner cells. It is not the job's own, so a newer value replaces it."""

    def _is_jobs_own(self, name: str) -> bool:
        return self.values.get(name, _ABSENT) is not self._lent.get(name, _ABSENT) and name in self.values

    def receive(self, description: Description, data_path: str) -> None:
        def bind(name: str, value: Any) -> None:
            if name in description["push"]:
                self.values[name] = with_own_gpu(value)
                self._lent.pop(name, None)
            elif not self._is_jobs_own(name):
                self.values[name] = self._lent[name] = with_own_gpu(value)

        parcel.import_submodules(description["imports"])
        if data_path:
            parcel.Parcel(_core.Mapping(data_path)).load(bind)

    @contextlib.contextmanager
    def with_locals(self, used: Set[str], assigned: Set[str]) -> Iterator[None]:
        """Many loops are inside a function, whose variables the cell could not reach otherwise."""
        before = {}
        for name, (function, value) in self._locals_of_callers(used | assigned).items():
            if name in assigned:
                link.notice(
                    f"`{name}` is a local variable of `{function}`, and assigning it here does not change that one"
                )
            if name in used and not self._is_jobs_own(name):
                before[name] = self.values.get(name, _ABSENT)
                self.values[name] = value
            elif name in used and self.values[name] is not value:
                link.notice(f"`{name}` is the job's global here, and not the local variable of `{function}`")
        try:
            yield
        finally:
            for name, value in before.items():
                self.values[name] = value
                if value is _ABSENT:
                    del self.values[name]

    def _locals_of_callers(self, names: Set[str]) -> dict[str, tuple[str, Any]]:
        found: dict[str, tuple[str, Any]] = {}
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if frame.f_globals is self.values and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
                variables = frame.f_locals
                found = {name: (frame.f_code.co_name, variables[name]) for name in names if name in variables} | found
                # Before Python 3.13 this is a copy that the frame keeps, and with it this step's tensors.
                if type(variables) is dict:
                    variables.clear()
        return found
