"""The error that a failed distributed cell raises."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from .common.installed import is_installed_file

if TYPE_CHECKING:
    from ._core import Failure

_FRAME = re.compile(r' +(?:\| +)?(?:File "(?P<file>.*)"|Cell(?: In\[\d+\])?), line \d+')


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

    def _render_traceback_(self) -> list[str]:
        return render("RankError", str(self), self.details)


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


def render(name: str, headline: str, details: str) -> list[str]:
    """What IPython shows in place of a traceback through the launcher."""
    lines, is_after_own_frame = [], False
    for line in details.splitlines():
        frame = _FRAME.match(line)
        is_own_frame = frame is not None and not is_installed_file(frame["file"] or "") and "<frozen" not in line
        is_own_code = is_after_own_frame and frame is None and line.startswith("    ")
        # The user's own frames stand out from the libraries' around them.
        lines.append(f"\x1b[{'32' if is_own_frame else '1'}m{line}\x1b[0m" if is_own_frame or is_own_code else line)
        is_after_own_frame = is_own_frame
    return [*lines, f"\x1b[31m{name}\x1b[0m: {headline}"]
