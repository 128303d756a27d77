"""The error that a failed distributed cell raises."""

from __future__ import annotations


class RankError(RuntimeError):
    """A rank, or a sweep's trial, did not finish its cell.

    `rank` is the one that caused it, or None if no single rank did. One of `exit_code` and `signal` says
    how it ended, where that is known. `remote_traceback` is its traceback, or its stack if it crashed.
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


def render(name: str, headline: str, details: str) -> list[str]:
    """What IPython shows in place of a traceback through the launcher."""
    return [*details.splitlines(), f"\x1b[31m{name}\x1b[0m: {headline}"]
