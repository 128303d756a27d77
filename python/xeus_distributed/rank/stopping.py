"""Tells the supervisor whether this rank is handling a Stop, and so deserves time, or has gone back to its work."""

from __future__ import annotations

import _thread
import ast
import contextlib
import functools
import inspect
import linecache
import signal
import sys
import threading
import time
import traceback
import weakref
from types import CodeType, FrameType

from ..common import interrupts
from ..common.private_names import relied_on
from . import frameworks, link, messages

_LOOK_EVERY = 0.1
_LONG_WAIT = 2.0


class _Token:
    """Lives as long as the KeyboardInterrupt that carries it."""


class Stop:
    """The state of one cell's Stop: whether it was asked for and raised, and whether the cell is still handling it."""

    def __init__(self, cell: int) -> None:
        self._cell = cell
        self._token: weakref.ref[_Token] | None = None
        self._places: list[tuple[int, CodeType, int]] = []
        self.has_left_the_cell = False
        self.waits_for_threads = False
        self.is_over = False
        self.is_handling = False
        self.was_asked = threading.Event()

    @property
    def was_raised(self) -> bool:
        return self._token is not None

    def interrupt(self) -> KeyboardInterrupt:
        """The KeyboardInterrupt to raise."""
        error, token = KeyboardInterrupt(), _Token()
        vars(error)["token"] = token
        self._token = weakref.ref(token)
        # Keeping the frames themselves would keep their variables alive.
        self._places = [(id(frame), frame.f_code, line) for frame, line in traceback.walk_stack(inspect.currentframe())]
        return error

    def wait_for_interrupt(self, seconds: float) -> None:
        """Returns only if the user has a handler of their own, or if no interrupt comes."""
        self.was_asked.wait(seconds)

    def watch(self, main_thread: int) -> None:
        self.was_asked.set()
        _thread.start_new_thread(self._keep_reporting, (main_thread,))

    @relied_on("Python", "a rank that handles a Stop gets no more time than one that ignores it")
    def _keep_reporting(self, main_thread: int) -> None:
        reported, call, since = (False, False), "", time.monotonic()
        while not self.is_over:
            frame, collectives = sys._current_frames()[main_thread], frameworks.loaded_collectives()
            if (current_call := collectives.call_at(frame) if collectives else "") != call:
                call, since = current_call, time.monotonic()
            state = self._is_handling(frame), bool(call) and time.monotonic() - since > _LONG_WAIT
            self.is_handling = state[0] and not state[1]
            del frame
            if state != reported and not self.is_over:
                reported = state
                link.send(messages.Handling(self._cell, *state))
            time.sleep(_LOOK_EVERY)

    def _is_handling(self, frame: FrameType) -> bool:
        if self.has_left_the_cell:
            return not self.waits_for_threads
        if self._token is None:
            return _has_own_handler()
        return self._token() is not None or not self._is_back_in_its_loop(frame)

    def _is_back_in_its_loop(self, frame: FrameType) -> bool:
        """Whether the innermost function that the interrupt did not end is still in the same loop."""
        lines = {(id(caller), caller.f_code): line for caller, line in traceback.walk_stack(frame)}
        for address, code, line in self._places:
            if (current_line := lines.get((address, code))) is not None:
                return any(first <= line <= last and first <= current_line <= last for first, last in _loops_in(code))
        return False


def _has_own_handler() -> bool:
    """Whether the user handles SIGINT, as with a flag that ends training. An empty handler does not count."""
    handler = signal.getsignal(signal.SIGINT)
    handler = getattr(handler, "__wrapped__", handler)
    code = getattr(handler, "__code__", None)
    does_something = code is None or bool(code.co_names or code.co_freevars)
    return (
        callable(handler)
        and does_something
        and not interrupts.is_ours(handler)
        and handler is not signal.default_int_handler
    )


@functools.lru_cache(maxsize=16)
def _loops_in(code: CodeType) -> list[tuple[int, int]]:
    with contextlib.suppress(SyntaxError):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
        loops = (node for node in nodes if isinstance(node, ast.For | ast.AsyncFor | ast.While))
        return [(loop.lineno, loop.end_lineno or loop.lineno) for loop in loops if loop.lineno >= code.co_firstlineno]
    return []
