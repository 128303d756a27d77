"""An exception in a rank, as the text that the notebook shows."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

from ..children import left_out
from ..common.cell_format import CALL_LABEL
from ..common.tracebacks import without_launcher
from ..transfer import sources
from ..transfer.rebuild import main_namespace
from ..transfer.scan import TransferError
from . import frameworks, messages

_LONGEST_TEXT = 100_000
_LARGEST_CODE = 2**31 - 1


def exit_code_of(error: BaseException) -> int:
    if not isinstance(error, SystemExit):
        return 1
    if not isinstance(error.code, int):
        return int(error.code is not None)
    # sys.exit() takes a bool or an integer of any size, and a report only a 32-bit number.
    return max(-_LARGEST_CODE, min(int(error.code), _LARGEST_CODE))


@contextlib.contextmanager
def unless_clean_exit() -> Iterator[None]:
    try:
        yield
    except SystemExit as error:
        if exit_code_of(error) != 0:
            raise


def describe(cell: int, error: BaseException) -> messages.Error:
    if isinstance(error, getattr(sys.modules.get("bdb"), "BdbQuit", ())):
        return messages.Error(cell, "you quit the debugger", "", "", 1)
    shown = traceback.TracebackException.from_exception(
        error.__cause__ or error if isinstance(error, TransferError) else error
    )
    for exception in _with_linked_exceptions(shown):
        _hide_launcher(exception)
    text = "".join(shown.format())
    if isinstance(error, TransferError):
        summary, text = str(error), text if error.__cause__ else ""
    else:
        lines = "".join(shown.format_exception_only()).strip()
        summary = lines.rpartition("\n")[2] if isinstance(error, SyntaxError) else lines
    if hint := left_out.explain(text):
        text += f"{hint}\n"
    if "/torch/" in text and (collectives := frameworks.loaded_collectives()) is not None:
        text += "".join(f"{line}\n" for line in collectives.advice(main_namespace(), only_stale=True))
    # A DataLoader's error has its worker's traceback in the message.
    text, summary = sources.with_labels(text), sources.with_labels(summary)
    places = [(os.path.basename(frame.filename), frame.lineno) for frame in shown.stack]
    # Ranks with one signature share one traceback, which must not stand for another rank's cause.
    causes = ["".join(exception.format_exception_only()) for exception in _with_linked_exceptions(shown)][1:]
    signature = repr([type(error).__name__, places, causes])
    return messages.Error(cell, _shorten(summary), _shorten(text), _shorten(signature), exit_code_of(error))


def _hide_launcher(shown: traceback.TracebackException) -> None:
    first_in_cell = next((index for index, frame in enumerate(shown.stack) if frame.filename in sources.labels), 0)
    frames = without_launcher(shown.stack[first_in_cell:])
    # The cell that stands for a call has no line that the user wrote.
    own = [frame for frame in frames if not sources.labels.get(frame.filename, "").startswith(CALL_LABEL)]
    shown.stack[:] = own or frames


def _with_linked_exceptions(shown: traceback.TracebackException) -> Iterator[traceback.TracebackException]:
    """The exception, and then those that are printed with it."""
    yield shown
    context = None if shown.__suppress_context__ else shown.__context__
    for linked in (shown.__cause__ or context, *(shown.exceptions or ())):
        if linked is not None:
            yield from _with_linked_exceptions(linked)


def _shorten(text: str) -> str:
    half = _LONGEST_TEXT // 2
    return (
        text
        if len(text) <= _LONGEST_TEXT
        else f"{text[:half]}\n… {len(text) - _LONGEST_TEXT} characters left out …\n{text[-half:]}"
    )
