"""Tells the supervisor where the main thread is, without disturbing it."""

from __future__ import annotations

import sys
import traceback

from ..private_names import relied_on
from . import frameworks, link, messages


@relied_on("Python", "long waits in a collective are not pointed out")
def report(cell: int, main_thread: int) -> None:
    frame = sys._current_frames().get(main_thread)
    if frame is None:
        return
    collectives = frameworks.loaded_collectives()
    # This is how faulthandler writes a stack, so the core can read both in the same way.
    stack = "".join(
        f'  File "{at.f_code.co_filename}", line {line} in {at.f_code.co_name}\n'
        for at, line in traceback.walk_stack(frame)
    )
    link.send(messages.Position(cell, stack, collectives.call_at(frame) if collectives else ""))
