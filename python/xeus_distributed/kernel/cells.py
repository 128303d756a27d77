"""Runs cells inside one asyncio loop, which goes on running between them."""

from __future__ import annotations

import asyncio
import atexit
import builtins
import contextlib
import contextvars
import getpass
import inspect
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from IPython.core import interactiveshell
from IPython.core.error import StdinNotImplementedError

from ..common import interrupts
from ..common.private_names import relied_on


class Cells:
    """Runs the kernel's cells as tasks of one asyncio loop, and handles their interrupts and requests for input."""

    def __init__(self, shell: Any, ask_user: Callable[[str, bool], str | None]) -> None:
        self._shell = shell
        self._ask_user = ask_user
        self._allow_stdin = False
        self._asking = threading.Lock()
        self._pid = os.getpid()
        self._loop = asyncio.new_event_loop()
        # All cells share one context, or what a cell sets with np.set_printoptions or decimal would end with it.
        self._context = contextvars.copy_context()
        self._cell: asyncio.Task[Any] | None = None
        asyncio.set_event_loop(self._loop)
        interrupts.handle_with(self._on_interrupt)
        os.register_at_fork(after_in_child=self._after_fork)
        builtins.input = lambda prompt="": self._ask(prompt, False)
        getpass.getpass = lambda prompt="Password: ", stream=None, **_: self._ask(prompt, True)

    def idle(self, *descriptors: int) -> None:
        if self._shell.exit_now:
            # The delay gives the reply time to leave.
            self._loop.call_later(0.1, _exit)
        for descriptor in descriptors:
            self._loop.add_reader(descriptor, self._loop.stop)
        try:
            self._run_loop()
        finally:
            for descriptor in descriptors:
                self._loop.remove_reader(descriptor)

    def execute(self, code: str, silent: bool, store_history: bool, allow_stdin: bool, expressions: str) -> str:
        """Returns the content of the reply as JSON."""
        shell = self._shell
        shell.last_error = None
        self._allow_stdin = allow_stdin
        # A cell may have replaced the handler of SIGINT.
        interrupts.handle_with(self._on_interrupt)
        cell = self._cell = self._loop.create_task(self._run(code, silent, store_history), context=self._context)
        cell.add_done_callback(lambda _: self._loop.stop())
        while not cell.done():
            self._run_loop()
        self._cell = None
        self._allow_stdin = False

        error = (
            KeyboardInterrupt()
            if cell.cancelled()
            else cell.exception() or cell.result().error_before_exec or cell.result().error_in_exec
        )
        payload = shell.payload_manager.read_payload()
        shell.payload_manager.clear_payload()
        if error is None:
            return json.dumps(
                {
                    "status": "ok",
                    "payload": payload,
                    "user_expressions": shell.user_expressions(json.loads(expressions)),
                },
                default=str,
            )
        name, message, lines = shell.last_error or (
            type(error).__name__,
            str(error).encode(errors="replace").decode(),
            [],
        )
        return json.dumps({"status": "error", "ename": name, "evalue": message, "traceback": lines, "payload": payload})

    async def _run(self, code: str, silent: bool, store_history: bool) -> Any:
        shell = self._shell
        try:
            if "await" not in code and "async" not in code:
                return shell.run_cell(code, store_history=store_history, silent=silent)
            try:
                transformed = shell.transform_cell(code)
            except Exception:
                # `run_cell` transforms the cell again below, and shows the error as the cell's own.
                transformed = None
            if (
                transformed is None
                or not shell.should_run_async(code, transformed_cell=transformed)
                or shell.loop_runner is not shell.loop_runner_map["asyncio"][0]
            ):
                return shell.run_cell(code, store_history=store_history, silent=silent)
            result = await shell.run_cell_async(
                code, store_history=store_history, silent=silent, transformed_cell=transformed
            )
            shell.events.trigger("post_execute")
            if not silent:
                shell.events.trigger("post_run_cell", result)
            return result
        finally:
            # A fork that the cell made has no kernel to go back to.
            if os.getpid() != self._pid:
                os._exit(0)

    def _run_loop(self) -> None:
        _set_running_loop(None)
        # These two exceptions leave the loop from whichever task raised them, and stay as that task's result.
        with contextlib.suppress(KeyboardInterrupt, SystemExit):
            self._loop.run_forever()
        # Widgets' handlers are called outside the loop, and expect to be able to start tasks.
        _set_running_loop(self._loop)

    def _on_interrupt(self) -> None:
        if self._cell is None or self._cell.done() or _is_ipython_noting_an_interrupt():
            return
        running = asyncio.current_task(self._loop)
        if running is not self._cell:
            self._loop.call_soon_threadsafe(self._cell.cancel)
        if running is not None:
            raise KeyboardInterrupt

    def _after_fork(self) -> None:
        self._allow_stdin = False

    def _ask(self, prompt: object, password: bool) -> str:
        with self._asking:
            if not self._allow_stdin:
                raise StdinNotImplementedError("input was requested, but this front end takes none now")
            answer = self._ask_user(str(prompt), password)
        if answer is None:
            raise KeyboardInterrupt
        if answer == "\x04":
            raise EOFError
        return answer


def _is_ipython_noting_an_interrupt() -> bool:
    """Whether IPython is handling an interrupt. A second one then can make it report the cell as a success."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    interrupted_file = next((file for file in files if file not in (__file__, interrupts.__file__)), None)
    return interrupted_file == interactiveshell.__file__ and isinstance(sys.exception(), KeyboardInterrupt)


@relied_on("Python", "the handlers of widgets cannot start tasks")
def _set_running_loop(loop: asyncio.AbstractEventLoop | None) -> None:
    asyncio._set_running_loop(loop)


def _exit() -> None:
    with relied_on("Python", "atexit handlers do not run"):
        atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)
