"""debugpy in a rank. It talks to the notebook through a socket pair and the rank's link, so it opens no port."""

from __future__ import annotations

import _thread
import itertools
import json
import os
import queue
import socket
import sys
import time
from importlib import import_module
from typing import Any

from ...common.installed import PACKAGE_FOLDER
from ...common.private_names import relied_on
from .. import link, messages
from ..stopping import Stop

_FIRST_OWN_REQUEST = 1 << 30
_OPENING_REQUESTS: list[dict[str, Any]] = [
    {"command": "initialize", "arguments": {"adapterID": "python", "pathFormat": "path"}},
    # The rank's own threads have to go on while its main one is stopped, since they carry the debugger's messages.
    {
        "command": "setDebuggerProperty",
        "arguments": {
            "multiThreadsSingleNotification": False,
            "dontTraceStartPatterns": [PACKAGE_FOLDER],
            "dontTraceEndPatterns": [],
        },
    },
    {
        "command": "attach",
        "arguments": {"justMyCode": True, "stopAllThreadsOnSuspend": False, "steppingResumesAllThreads": False},
    },
]


class Debugger:
    """Starts debugpy in this rank, and carries its requests and events to and from the notebook."""

    def __init__(self) -> None:
        self._ours, self._theirs = socket.socketpair()
        self._numbers = itertools.count(_FIRST_OWN_REQUEST)
        self._answered: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._label = ""

    @relied_on("debugpy", "this cell's breakpoints are ignored")
    def set_breakpoints(self, requests: list[dict[str, Any]], label: str) -> None:
        """Returns once the breakpoints are in place."""
        is_first, self._label = not self._label, label
        if is_first:
            requests = [*_OPENING_REQUESTS, *requests, {"command": "configurationDone", "arguments": {}}]
            _thread.start_new_thread(self._read, ())
        numbered = [{**request, "type": "request", "seq": next(self._numbers)} for request in requests]
        _thread.start_new_thread(self.pass_on, tuple(json.dumps(request).encode() for request in numbered))
        if is_first:
            self._connect()
        while self._answered.get() != numbered[-1]["seq"]:
            pass
        # This event tells the notebook that there is a debugger here to send later changes to.
        self._tell_notebook({"type": "event", "event": "initialized"})

    def _connect(self) -> None:
        os.environ["PYDEVD_DISABLE_FILE_VALIDATION"] = "1"
        debugpy = import_module("debugpy")
        debugpy.configure(subProcess=False)
        pydevd: Any = sys.modules["pydevd"]
        pydevd.start_client = lambda *_: self._theirs
        debugpy.connect(1)

    def resume_after_interrupt(self, stop: Stop) -> None:
        """The interrupt ends a halt at a breakpoint, but debugpy would halt again at the next line."""

        def resume() -> None:
            while not stop.was_raised and not stop.is_over:
                time.sleep(0.01)
            request = {"type": "request", "seq": next(self._numbers), "command": "continue"}
            self.pass_on(json.dumps({**request, "arguments": {"threadId": "*"}}).encode())

        _thread.start_new_thread(resume, ())

    def pass_on(self, *requests: bytes) -> None:
        self._ours.sendall(b"".join(b"Content-Length: %d\r\n\r\n%s" % (len(request), request) for request in requests))

    def _read(self) -> None:
        stream = self._ours.makefile("rb")
        while header := stream.readline():
            stream.readline()
            message = json.loads(stream.read(int(header.partition(b":")[2])))
            if message.get("request_seq", 0) >= _FIRST_OWN_REQUEST:
                self._answered.put(message["request_seq"])
            elif message["type"] == "response" or message.get("event") in ("stopped", "continued"):
                self._tell_notebook(message)

    def _tell_notebook(self, message: dict[str, Any]) -> None:
        link.send(messages.ForFrontEnd("debugger", json.dumps([self._label, message]).encode()))


current = Debugger()
