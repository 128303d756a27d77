"""xeus-python's IPython shell, brought to what people expect from ipykernel."""

from __future__ import annotations

import codecs
import contextlib
import faulthandler
import importlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from xeus_python_shell.display import XDisplayHook, XDisplayPublisher
from xeus_python_shell.shell import XPythonShell, XPythonShellApp

from ..common.import_hooks import when_imported
from ..common.json_values import as_json
from ..common.streams import use_line_writers
from . import history
from .cell_files import Compiler
from .cells import Cells
from .rank_debugger import RankDebugger


class ZMQInteractiveShell(XPythonShell):  # type: ignore[misc]
    """Named as ipykernel's shell is, because libraries such as rich recognise a notebook by that name."""

    report_error: Callable[[str, str, list[str]], None]

    def _showtraceback(self, kind: Any, error: Any, lines: list[str]) -> None:
        try:
            message = str(error)
        except Exception:
            # The user's `__str__` may raise anything, and the cell's own error still has to be shown.
            message = "<exception str() failed>"
        name, message, *lines = (text.encode(errors="replace").decode() for text in (kind.__name__, message, *lines))
        self.last_error = [name, message, lines]
        # The error is sent at once and not with the reply, so that errors in widgets' handlers show too.
        self.report_error(name, message, lines)

    @property
    def parent_header(self) -> Any:
        return self.kernel.get_parent()

    def _tee(self, channel: str) -> contextlib.AbstractContextManager[None]:
        """Does nothing. IPython's would keep all text for %notebook, through a wrapper that splits a print's write."""
        return contextlib.nullcontext()

    def ask_exit(self) -> None:
        self.exit_now = True
        self.payload_manager.write_payload({"source": "ask_exit", "keepkernel": False})

    def set_next_input(self, text: str, replace: bool = False) -> None:
        self.payload_manager.write_payload({"source": "set_next_input", "text": text, "replace": replace})


class KernelApp(XPythonShellApp):  # type: ignore[misc]
    """The application that the C++ interpreter makes. It sets up the shell, and runs cells through its `cells`."""

    def initialize(self, use_jedi: bool = False, argv: list[str] | None = None) -> None:
        # A crash must be told to the terminal: nothing will be left to read the cell's pipes.
        faulthandler.enable(os.dup(2))
        codecs.register_error("replacement_character", _replacement_character)
        use_line_writers("replacement_character")
        # Commands run with `!` get a terminal, and must not wait in a pager.
        os.environ.update(TERM="xterm-color", CLICOLOR="1", PAGER="cat", GIT_PAGER="cat")
        # debugpy would warn of Python's frozen modules, under whichever cell ran last.
        os.environ.setdefault("PYDEVD_DISABLE_FILE_VALIDATION", "1")
        when_imported("tqdm.autonotebook", _use_widget_bars)
        super().initialize(use_jedi, [])

    def init_shell(self, use_jedi: bool = False) -> None:
        # transformers and older tqdm look for this section to decide that they can use widgets.
        self.config.IPKernelApp.parent_appname = "xdistributed"
        self.shell = ZMQInteractiveShell.instance(
            use_jedi,
            parent=self,
            profile_dir=self.profile_dir,
            display_pub_class=XDisplayPublisher,
            displayhook_class=XDisplayHook,
            compiler_class=Compiler,
            user_ns=self.user_ns,
        )
        self.shell.report_error = lambda name, message, lines: print(*lines, sep="\n", file=sys.stderr)

    def connect(
        self, ask_user: Callable[[str, bool], str | None], publish_error: Callable[[str, str, list[str]], None]
    ) -> None:
        """Called by the C++ interpreter once xeus-python has set the shell up."""
        self.shell.report_error = publish_error
        self.shell.rank_debugger = RankDebugger(lambda event: self.shell.publish_debug_event(event))
        publisher, hook = self.shell.display_pub, self.shell.displayhook
        publisher.publish_display_data = _with_plain_json(publisher.publish_display_data)
        hook.publish_execution_result = _with_plain_json(hook.publish_execution_result)
        _accept_any_buffer(importlib.import_module("comm"))
        _announce_handlers(importlib.import_module("comm"), self.shell.events)
        history.write_a_little_later(self.shell.history_manager)
        self.cells = Cells(self.shell, ask_user)
        self.shell.extension_manager.load_extension("xeus_distributed")
        # The extension is not listed as loaded, so that `%load_ext xeus_distributed` prints nothing.
        self.shell.extension_manager.loaded.discard("xeus_distributed")


def _with_plain_json(publish: Callable[..., None]) -> Callable[..., None]:
    """xeus-python refuses NumPy numbers, dates and lone surrogates, which libraries put in their bundles."""

    def publish_plain(*parts: Any) -> None:
        try:
            publish(*parts)
        except (RuntimeError, UnicodeError):
            publish(*json.loads(json.dumps(parts, default=as_json, ensure_ascii=False).encode(errors="replace")))

    return publish_plain


def _accept_any_buffer(comm: Any) -> None:
    """xeus-python takes only bytes and memory views, where the protocol allows every buffer."""

    def with_bytes(method: Callable[..., Any], position: int) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            given = arguments[position] if len(arguments) > position else options.pop("buffers", None)
            return method(
                *arguments[:position], **options, buffers=[memoryview(buffer).tobytes() for buffer in given or ()]
            )

        return call

    for name, position in (("send", 3), ("close", 3), ("__init__", 4)):
        setattr(comm.Comm, name, with_bytes(getattr(comm.Comm, name), position))


def _announce_handlers(comm: Any, events: Any) -> None:
    """ipykernel tells extensions when a widget's handler runs, and xeus-python does not."""
    register = comm.Comm.on_msg

    def on_msg(self: Any, handler: Callable[[Any], None] | None) -> None:
        def handle(message: Any) -> None:
            if handler is not None:
                events.trigger("pre_execute")
                handler(message)
                events.trigger("post_execute")

        register(self, handle)

    comm.Comm.on_msg = on_msg


def _use_widget_bars(autonotebook: Any) -> None:
    """tqdm chooses widgets only where ipykernel has been imported."""
    notebook = importlib.import_module("tqdm.notebook")
    if notebook.IProgress is not None:
        autonotebook.tqdm, autonotebook.trange = notebook.tqdm, notebook.trange


def _replacement_character(error: Any) -> tuple[bytes, int]:
    return "\N{REPLACEMENT CHARACTER}".encode() * (error.end - error.start), error.end
