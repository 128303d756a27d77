"""Tells the supervisor where the main thread is, without disturbing that thread."""

from __future__ import annotations

import contextlib
import sys
import time
import traceback

from ...common.private_names import relied_on
from .. import frameworks, link, messages


@relied_on("Python", "long waits in a collective are not pointed out")
def report(cell: int, main_thread: int, began_at_ns: int, is_final: bool) -> None:
    frame = sys._current_frames().get(main_thread)
    if frame is None:
        return
    collectives = frameworks.loaded_collectives()
    # The stack is in faulthandler's format, so the core can read both in the same way.
    stack = "".join(
        f'  File "{caller.f_code.co_filename}", line {line} in {caller.f_code.co_name}\n'
        for caller, line in traceback.walk_stack(frame)
    )
    call, recent, begun = "", [], {}
    # The main thread may be destroying a process group meanwhile, and an error here would end the rank's listener.
    with contextlib.suppress(RuntimeError, ValueError):
        if collectives is not None:
            call = "" if is_final else collectives.call_at(frame)
            recent, begun = frameworks.load("flight_recorder").read(began_at_ns)
    link.send(messages.Position(cell, stack, call, recent, begun, time.time_ns() // 1000, is_final))
