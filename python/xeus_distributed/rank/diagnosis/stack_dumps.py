"""The rank's Python stack for the core, on a crash and on request."""

from __future__ import annotations

import faulthandler
import signal

from ... import _core
from .. import link


def arm() -> None:
    """faulthandler writes from the signal handler itself, so it works inside native code that holds the GIL.

    Python does not know of faulthandler's handler, so code that saves and restores every handler removes it. The Python
    handler is then left, and keeps the request from killing the rank.
    """
    faulthandler.disable()
    faulthandler.enable(link.STACK_DESCRIPTOR)
    faulthandler.unregister(_core.STACK_SIGNAL)
    signal.signal(_core.STACK_SIGNAL, _dump)
    faulthandler.register(_core.STACK_SIGNAL, link.STACK_DESCRIPTOR, all_threads=False)


def _dump(*_: object) -> None:
    faulthandler.dump_traceback(link.STACK_DESCRIPTOR, all_threads=False)
