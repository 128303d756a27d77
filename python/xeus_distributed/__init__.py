"""Run a notebook cell on several processes with `%%distributed`."""

# Ranks and their children import this package too, so it imports the notebook's side only when that is used.
from __future__ import annotations

from typing import TYPE_CHECKING

from .errors import RankError
from .reporting import report

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from .record import Run

__all__ = ["RankError", "last_run", "report"]


def last_run() -> Run | None:
    """The last distributed cell that started its ranks, whether it failed or not."""
    from .record import last

    return last()


def load_ipython_extension(shell: InteractiveShell) -> None:
    from .notebook.magics.extension import install

    install(shell)
