"""The local variables of a function that calls `run_cell_magic`. The cell that the call runs sees these variables."""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import traceback
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

if TYPE_CHECKING:
    from ...transfer.names import Usage
    from ...transfer.scan import Scan


_given: contextvars.ContextVar[Mapping[str, Any]] = contextvars.ContextVar("variables")


@contextlib.contextmanager
def having(variables: Mapping[str, Any]) -> Iterator[None]:
    """In the block, a cell sees these in place of a calling function's variables."""
    token = _given.set(variables)
    try:
        yield
    finally:
        _given.reset(token)


def variables() -> Mapping[str, Any]:
    """The calling function's variables, or none if the cell was not called from a function."""
    if (given := _given.get(None)) is not None:
        return given
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    caller = next((frame.f_back for frame in frames if frame.f_code.co_name == "run_cell_magic"), None)
    is_function = caller is not None and caller.f_code.co_flags & inspect.CO_OPTIMIZED
    return dict(caller.f_locals) if caller is not None and is_function else {}


def variables_for(usage: Usage, pushed: Iterable[str]) -> dict[str, Any]:
    """The calling function's variables that the cell reads or pushes."""
    wanted = {*usage.reads, *pushed}
    return {name: value for name, value in variables().items() if name in wanted} if wanted else {}


def refuse_clashes(shell: Any, local: Mapping[str, Any], scans: Mapping[str, Scan]) -> None:
    """A rank has one variable of each name, so the notebook's functions would read the caller's."""
    for name, value in local.items():
        if shell.user_ns.get(name, value) is value:
            continue
        for user, found in scans.items():
            if name in found.findings.needs:
                raise UsageError(
                    f"the cell reads the calling function's `{name}`, and `{user}` reads the notebook's; "
                    "rename one of them"
                )
