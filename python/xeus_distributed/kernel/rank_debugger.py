"""Joins the ranks' debuggers to the kernel's own, so that a front end sees one program with a thread for each rank.

The kernel's control thread calls `answer` and `amend`, with JSON.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import queue
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

Message = dict[str, Any]
_IDS = ("threadId", "frameId", "variablesReference")
_FIRST_ID = 1_000_000_000
_ANSWER_SECONDS = 20


class _Rank(NamedTuple):
    label: str
    send: Callable[[str, bytes], None]


class RankDebugger:
    """Passes a front end's debug requests to the ranks that they are about, and the ranks' events back.

    It gives the ranks' threads, frames and variables ids of its own, since each rank's debugger counts by itself.
    """

    def __init__(self, publish: Callable[[str], None]) -> None:
        self._publish = publish
        self.breakpoints: dict[str, Message] = {}
        """By file: the arguments that set its breakpoints."""
        self._ranks: dict[Hashable, _Rank] = {}
        self._ids: dict[tuple[Hashable, int], int] = {}
        self._owners: dict[int, tuple[Hashable, int]] = {}
        self._stopped: dict[int, Message] = {}
        """By stopped thread, oldest first: the event that announced the stop."""
        self._numbers = itertools.count(1)
        self._answers: dict[int, queue.SimpleQueue[Message]] = {}

    def answer(self, request_text: str, _reply: str) -> str:
        """A rank's reply to the request, or "null" if the request is about no rank."""
        request = json.loads(request_text)
        arguments = request.get("arguments") or {}
        if request.get("command") == "continue" and self._stopped and arguments.get("threadId") not in self._owners:
            # JupyterLab forgets which thread it shows before it asks for that thread to go on.
            arguments["threadId"] = next(reversed(self._stopped))
        owned = {name: self._owners[arguments[name]] for name in _IDS if arguments.get(name) in self._owners}
        if not owned:
            return "null"
        key = next(iter(owned.values()))[0]
        # The rank may end, and be forgotten, right after it has answered.
        rank = self._ranks.get(key)
        reply = self._ask(key, request["command"], arguments | {name: own for name, (_, own) in owned.items()})
        if rank is not None:
            for frame in (reply.get("body") or {}).get("stackFrames", ()):
                frame.update(id=self._id_of(key, frame["id"]), name=f"{frame['name']} [{rank.label}]")
        if request["command"] == "continue":
            reply["body"] = {"allThreadsContinued": False}
        return json.dumps(
            {**self._with_our_ids(key, reply), "request_seq": request.get("seq"), "command": request["command"]}
        )

    def amend(self, request_text: str, reply_text: str) -> str:
        """Learns from what the kernel's own debugger has answered, and adds the ranks to the answer."""
        request, reply = json.loads(request_text), json.loads(reply_text)
        arguments, body = request.get("arguments") or {}, reply.get("body") or {}
        match request.get("command") if reply.get("success") else None:
            case "setBreakpoints":
                self._set_breakpoints(arguments)
            case "disconnect":
                for known in list(self.breakpoints.values()):
                    self._set_breakpoints({**known, "breakpoints": []})
                for key, own in [self._owners[thread] for thread in self._stopped]:
                    self._send(key, "continue", {"threadId": own})
            case "threads":
                stopped = ((thread, self._ranks.get(self._owners[thread][0])) for thread in list(self._stopped))
                body["threads"] += [{"id": thread, "name": rank.label} for thread, rank in stopped if rank]
            case "debugInfo":
                body["stoppedThreads"] = [*(body.get("stoppedThreads") or ()), *self._stopped]
        return json.dumps(reply)

    def _set_breakpoints(self, arguments: Message) -> None:
        self.breakpoints[arguments["source"]["path"]] = arguments
        for key in list(self._ranks):
            self._send(key, "setBreakpoints", arguments)

    def take_message(self, send: Callable[[str, bytes], None], key: Hashable, label: str, message: Message) -> None:
        self._ranks[key] = _Rank(label, send)
        if (answers := self._answers.get(message.get("request_seq", 0))) is not None:
            answers.put(message)
        elif message.get("event") == "stopped":
            event = self._with_our_ids(key, message)
            event["body"]["allThreadsStopped"] = False
            self._stopped[event["body"]["threadId"]] = event
            self._publish(json.dumps(event))
        elif message.get("event") == "continued":
            self._note_continued(self._id_of(key, message["body"]["threadId"]))

    def forget(self, key: Hashable) -> None:
        """Drops a rank that has ended, and reports its stopped threads as continued."""
        self._ranks.pop(key, None)
        for thread in [thread for thread in self._stopped if self._owners[thread][0] == key]:
            self._note_continued(thread)

    def end_cell(self) -> None:
        """Reports all stopped threads as continued, since an interrupt ends a rank's stop without an event."""
        for thread in list(self._stopped):
            self._note_continued(thread)

    def _note_continued(self, thread: int) -> None:
        if self._stopped.pop(thread, None) is not None:
            body = {"threadId": thread, "allThreadsContinued": False}
            self._publish(json.dumps({"type": "event", "seq": 0, "event": "continued", "body": body}))
            threading.Timer(0.3, self._show_next_stop).start()

    def _show_next_stop(self) -> None:
        """Announces the latest stop again. JupyterLab shows one thread, and none once that thread has gone on."""
        if events := list(self._stopped.values()):
            self._publish(json.dumps(events[-1]))

    def _send(self, key: Hashable, command: str, arguments: Message, number: int = 0) -> bool:
        request = {"type": "request", "seq": number or next(self._numbers), "command": command, "arguments": arguments}
        if (rank := self._ranks.get(key)) is not None:
            rank.send("debugger", json.dumps(request).encode())
        return rank is not None

    def _ask(self, key: Hashable, command: str, arguments: Message) -> Message:
        number = next(self._numbers)
        answers = self._answers[number] = queue.SimpleQueue()
        try:
            with contextlib.suppress(queue.Empty):
                if self._send(key, command, arguments, number):
                    return answers.get(timeout=_ANSWER_SECONDS)
            return {"type": "response", "seq": 0, "success": False, "message": "the rank has ended, or does not answer"}
        finally:
            del self._answers[number]

    def _id_of(self, key: Hashable, own: int) -> int:
        ours = self._ids.setdefault((key, own), _FIRST_ID + len(self._ids))
        self._owners[ours] = key, own
        return ours

    def _with_our_ids(self, key: Hashable, part: Any) -> Any:
        if isinstance(part, list):
            return [self._with_our_ids(key, item) for item in part]
        if isinstance(part, dict):
            return {
                name: self._id_of(key, value) if name in _IDS and value else self._with_our_ids(key, value)
                for name, value in part.items()
            }
        return part
