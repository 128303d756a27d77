"""The ways of looking into a cell. Each is imported only by a cell that asks for it."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

from ...common import place
from ...common.cell_format import POST_MORTEM, Description
from .. import frameworks, link
from ..results.saving import Saver
from ..stopping import Stop
from . import failed_frames


def prepare(description: Description, text: str) -> None:
    """Drops the last cell's error and applies `verify=`. Call it before the process group starts."""
    if POST_MORTEM not in text:
        failed_frames.keep(None)
    if description["verify"] and os.environ.get("TORCH_DISTRIBUTED_DEBUG", "").upper() != "DETAIL":
        _check_collectives()


def _check_collectives() -> None:
    """At the debug level DETAIL, torch wraps each new process group in its checks."""
    collectives = frameworks.loaded_collectives()
    if collectives is not None and collectives.has_peers():
        return link.notice(
            "verify=on cannot check a process group that already runs; stop the group, and start it with verify=on"
        )
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    if collectives is not None:
        sys.modules["torch.distributed"].set_debug_level_from_env()


@contextlib.contextmanager
def cell_body(description: Description, trial: int | None, folder: str, saver: Saver, stop: Stop) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if requests := description["debugger_requests"]:
            from . import debugger

            debugger.current.set_breakpoints(requests, f"rank {place.rank}" if trial is None else f"trial {trial}")
        if description["profile"]:
            profiler = frameworks.load("profiler")
            stack.enter_context(profiler.profiling(folder, saver.hand_over_profile))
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
