"""The errors that a failed distributed cell and a failed map raise."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from .common.advice import shown_apart
from .common.tracebacks import render

if TYPE_CHECKING:
    from ._core import Failure


class RankError(RuntimeError):
    """A rank, or a sweep's trial, did not finish its cell.

    `rank` is the rank that caused the failure, or None if no single rank did. One of `exit_code` and `signal` says how
    that rank ended, where that is known. `remote_traceback` is its traceback, or its stack if it crashed.
    """

    __module__ = "xeus_distributed"

    def __init__(
        self,
        headline: str,
        *,
        rank: int | None = None,
        exit_code: int | None = None,
        signal: int | None = None,
        remote_traceback: str = "",
        details: str = "",
    ) -> None:
        super().__init__(headline)
        self.rank = rank
        self.exit_code = exit_code
        self.signal = signal
        self.remote_traceback = remote_traceback
        self.details = details
        self.advice = ""
        """The end of the details, which says what was saved and what to do."""

    def _render_traceback_(self, name: str = "RankError") -> list[str]:
        return render(name, str(self), shown_apart(self.details, self.advice))


class MapError(RuntimeError):
    """Some items of a `map` failed. `failed` has their positions, and `first_traceback` the first one's traceback."""

    __module__ = "xeus_distributed"

    def __init__(self, headline: str, failed: list[int] | None = None, first_traceback: str = "") -> None:
        super().__init__(headline)
        self.failed, self.first_traceback = failed or [], first_traceback
        if first_traceback:
            self.__cause__ = _ItemFailed(f"\n{first_traceback}")

    def _render_traceback_(self) -> list[str]:
        return render("MapError", str(self), self.first_traceback)


class _ItemFailed(Exception):
    """Shows an item's traceback above the map's."""

    __module__, __qualname__ = "builtins", "The first item that failed"


def error_of(failure: Failure, lead: str = "") -> RankError:
    return RankError(
        lead + failure.headline,
        rank=failure.rank,
        exit_code=failure.exit_code,
        signal=failure.signal,
        remote_traceback=failure.remote_traceback,
        details=failure.details,
    )


def is_pruning(headline: str) -> bool:
    """Whether ranks ended with Optuna's `TrialPruned`, which is no failure."""
    return re.search(r"failed: optuna\.\S*TrialPruned\b", headline) is not None
