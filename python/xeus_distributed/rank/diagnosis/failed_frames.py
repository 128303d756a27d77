"""pdb at the place where this rank's cell failed."""

from __future__ import annotations

import contextlib
import sys
from types import TracebackType

from ...common.installed import PACKAGE_FOLDER
from .. import errors, link

_last_error: BaseException | None = None


def keep(error: BaseException | None) -> None:
    """A group keeps an error only until its next cell, since the frames may hold much memory."""
    global _last_error
    _last_error = error


def reopen() -> None:
    if _last_error is None:
        link.notice("this rank has no error to debug: it finished its last cell")
    else:
        open_at(_last_error)


def open_at(error: BaseException) -> None:
    import pdb

    print(errors.describe(0, error).traceback, end="", file=sys.stderr)
    debugger = pdb.Pdb(nosigint=True, readrc=False)
    debugger.reset()
    # Where the front end takes no input, the error itself is still what matters.
    with contextlib.suppress(RuntimeError):
        debugger.interaction(None, _without_launcher(error.__traceback__))


def _without_launcher(entry: TracebackType | None) -> TracebackType | None:
    kept = []
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(PACKAGE_FOLDER):
            kept.append(entry)
        entry = entry.tb_next
    for original in reversed(kept):
        entry = TracebackType(entry, original.tb_frame, original.tb_lasti, original.tb_lineno)
    return entry
