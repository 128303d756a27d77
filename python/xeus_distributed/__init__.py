"""Run a notebook cell on several processes with `%%distributed`."""

# Ranks and their children import this package too, so it imports the notebook's side only when that is used.
from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from .blocks import split
from .decorator import distributed
from .errors import MapError, RankError
from .reporting import report

if TYPE_CHECKING:
    import os
    from collections.abc import Callable

    from IPython.core.interactiveshell import InteractiveShell

    from .record import Run
    from .stored_runs import StoredRun

# `map` is left out, since `import *` would hide Python's own.
__all__ = ["MapError", "RankError", "distributed", "last_run", "report", "runs", "split"]


def map(
    function: Callable[[Any], Any],
    items: Any,
    batch_size: int | None = None,
    resume: bool | str = False,
    errors: Literal["raise", "keep"] = "raise",
) -> Any:
    """Shares the items out over the ranks, and gives every rank all the results in the items' order.

    Every rank calls it with the same sequence, array, tensor, DataFrame, Series or Dataset. Without `batch_size` the
    function gets one item, and the result is a list. With it, the function gets a slice and returns a row for each
    item, as a list, array, tensor, frame or a dict of those, and these are joined in kind.

    Items that fail raise `MapError` once the others have finished, or with `errors="keep"` leave their exceptions in a
    list of the results. `resume=True` takes over what an earlier map had finished with the same function and items, and
    `resume="RUN"` takes that run's results although the function has changed. Outside a rank, one process does all the
    work.
    """
    from .mapping import sharing

    return sharing.run(function, items, batch_size, resume, errors)


def last_run() -> Run | None:
    """The last distributed cell that started its ranks, whether it failed or not."""
    from .record import last

    return last()


def runs(store: str | os.PathLike[str] | None = None) -> list[StoredRun]:
    """The kept runs, newest first. The default store is that of `%distributed config`, or else the usual one."""
    from .stored_runs import in_store

    return in_store(store)


def load_ipython_extension(shell: InteractiveShell) -> None:
    from .notebook.magics.extension import install

    install(shell)
