"""The ways of looking into a cell. Each is imported only by a cell that asks for it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from ...common import place
from ...common.cell_format import POST_MORTEM, Description
from ...common.import_hooks import when_imported
from .. import frameworks, link
from ..results.saving import Saver
from ..stopping import Stop
from . import failed_frames


def prepare(description: Description, text: str) -> None:
    """Drops the last cell's error and applies `verify=`, which a group keeps."""
    if POST_MORTEM not in text:
        failed_frames.keep(None)
    if description["verify"]:
        when_imported("torch", lambda _: frameworks.load("verifying").start())


@contextlib.contextmanager
def cell_body(description: Description, trial: int | None, folder: str, saver: Saver, stop: Stop) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if requests := description["debugger_requests"]:
            from . import debugger

            debugger.current.set_breakpoints(requests, f"rank {place.rank}" if trial is None else f"trial {trial}")
        if description["profile"]:
            profiler = frameworks.load("profiler")
            stack.enter_context(profiler.profiling(folder, saver.hand_over_profile, stop))
        try:
            yield
        except BaseException as error:
            if description["group"] is not None and not isinstance(error, SystemExit):
                failed_frames.keep(error)
            has_quit = isinstance(error, getattr(sys.modules.get("bdb"), "BdbQuit", ()))
            if (
                description["debug"]
                and isinstance(error, Exception)
                and link.is_rank()
                and not (stop.was_raised or has_quit)
            ):
                failed_frames.open_at(error)
            raise
