"""Run a notebook cell on several processes with `%%distributed`."""

# Ranks and their children import this package too, so it imports the notebook's side only when that is used.
from __future__ import annotations

from typing import TYPE_CHECKING

from .errors import RankError
from .reporting import report

if TYPE_CHECKING:
    import os

    from IPython.core.interactiveshell import InteractiveShell

    from .record import Run
    from .stored_runs import StoredRun

__all__ = ["RankError", "last_run", "report", "runs"]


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
