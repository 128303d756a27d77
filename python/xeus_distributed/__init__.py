"""Run a notebook cell on several processes with `%%distributed`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .errors import RankError
from .record import last_run

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

__all__ = ["RankError", "last_run"]


def load_ipython_extension(shell: InteractiveShell) -> None:
    # Imported here because ranks and their children import this package too, and must not pay for IPython.
    from .notebook.magics import install

    install(shell)
