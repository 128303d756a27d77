"""The front end's side of a kernel's debugger."""

import itertools

from .kernel import wait_until


class Debugger:
    def __init__(self, kernel):
        self._kernel, self._sequence = kernel, itertools.count(1)
        self.ask(
            "initialize",
            clientID="test",
            adapterID="python",
            pathFormat="path",
            linesStartAt1=True,
            columnsStartAt1=True,
        )
        self.ask("attach")

    def ask(self, command, **arguments):
        client = self._kernel.client
        content = {"type": "request", "seq": next(self._sequence), "command": command, "arguments": arguments}
        client.control_channel.send(client.session.msg("debug_request", content))
        reply = client.control_channel.get_msg(timeout=60)["content"]
        assert reply["success"], reply
        return reply.get("body")

    def break_at(self, code, *lines):
        """Returns the cell's file."""
        path = self.ask("dumpCell", code=code)["sourcePath"]
        self.ask(
            "setBreakpoints", source={"path": path}, breakpoints=[{"line": one} for one in lines], sourceModified=False
        )
        return path

    def stopped(self, count):
        def threads():
            self._kernel.pump()
            return found if len(found := self.ask("debugInfo")["stoppedThreads"]) >= count else None

        return wait_until(threads, 60, f"{count} stopped threads")

    def frames(self, thread):
        return self.ask("stackTrace", threadId=thread)["stackFrames"]

    def variables(self, frame):
        scope = self.ask("scopes", frameId=frame["id"])["scopes"][0]
        found = self.ask("variables", variablesReference=scope["variablesReference"])["variables"]
        return {one["name"]: one["value"] for one in found}
