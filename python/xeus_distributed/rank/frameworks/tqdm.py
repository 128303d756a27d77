"""tqdm: every bar of a rank is drawn on that rank's one live line."""

from __future__ import annotations

import functools
import inspect
import time
import traceback
from typing import Any

from ...common.installed import is_installed_file

_SHORT_SECONDS = 10


def patch_cursor(std: Any) -> None:
    """A nested bar reaches its row by printing newlines, each of which would end a line in the cell."""
    std.tqdm.moveto = lambda self, rows: None


def patch_ending(std: Any) -> None:
    """A library's short bar that has run to its end with no numbers, as "Writing model shards" does, leaves no line."""
    start, close = std.tqdm.__init__, std.tqdm.close

    @functools.wraps(start)
    def start_noting_maker(bar: Any, *arguments: Any, **options: Any) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        maker = next(frame for frame in frames if "tqdm" not in str(frame.f_globals.get("__name__")).split("."))
        bar.is_of_library = is_installed_file(maker.f_code.co_filename)
        start(bar, *arguments, **options)

    @functools.wraps(close)
    def close_tidily(bar: Any) -> None:
        state = vars(bar)
        is_short = time.time() - state.get("start_t", 0) < _SHORT_SECONDS
        if (
            state.get("is_of_library")
            and is_short
            and state.get("n") == state.get("total")
            and not state.get("postfix")
        ):
            bar.leave = False
        close(bar)

    std.tqdm.__init__, std.tqdm.close = start_noting_maker, close_tidily


def patch_widget(notebook: Any) -> None:
    """A widget for each rank's bar would be in no log, and would show nothing in a background job."""
    notebook.tqdm = notebook.tqdm_notebook = notebook.std_tqdm
