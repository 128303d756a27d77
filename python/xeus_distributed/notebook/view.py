"""Shows the core's events in the cell, through whichever kernel is running."""

from __future__ import annotations

import collections
import json
import os
import sys
import time
from typing import Any, NamedTuple

_KEPT_BYTES = 4 << 20
_KEPT_OUTPUTS = 200
_REDRAWN_BYTES_PER_SECOND = 200_000


class _Output(NamedTuple):
    kind: str
    """stdout, stderr or display."""
    text: str
    """The lines, or a display's label."""
    bundle: str = ""
    member: int = -1


class View:
    """A front end can only clear a whole cell, so for one rank's `clear_output` the others' output is shown again."""

    def __init__(self, shell: Any) -> None:
        self._publisher = shell.display_pub
        self._has_front_end = getattr(shell, "kernel", None) is not None
        self._id = os.urandom(8).hex()
        self._panel: dict[str, str] | None = None
        self._shown: collections.deque[_Output] = collections.deque()
        self._shown_bytes = 0
        self._forgot_some = False
        self._needs_redraw = False
        self._may_redraw_at = 0.0

    def handle(self, kind: str, text: str, detail: str, member: int) -> None:
        if kind == "live":
            self.show_panel(text, detail)
        elif kind == "clear":
            self._clear(text, member)
        else:
            output = _Output(kind, text, detail, member)
            self._keep(output)
            if not self._needs_redraw:
                self._show(output)

    def notice(self, text: str) -> None:
        self.handle("stderr", f"[distributed] {text}\n", "", -1)

    def show_panel(self, text: str, html: str = "") -> None:
        is_update, self._panel = self._panel is not None, {"text/plain": text, **({"text/html": html} if html else {})}
        if self._has_front_end and not self._needs_redraw:
            self._publisher.publish(self._panel, {}, transient={"display_id": self._id}, update=is_update)

    def catch_up(self, finished: bool) -> None:
        """Call after each batch."""
        if finished and not self._has_front_end and self._panel and self._panel["text/plain"]:
            print(self._panel["text/plain"])
        if not self._needs_redraw or not (finished or time.monotonic() >= self._may_redraw_at):
            return
        self._needs_redraw = False
        text_bytes = sum(len(output.text) for output in self._shown)
        self._may_redraw_at = time.monotonic() + max(
            0.1, len(self._shown) / 200, text_bytes / _REDRAWN_BYTES_PER_SECOND
        )
        self._publisher.clear_output(wait=bool(self._shown))
        if self._panel is not None:
            self._publisher.publish(self._panel, {}, transient={"display_id": self._id})
        if self._forgot_some:
            self._show(_Output("stderr", "[distributed] earlier lines are only in the logs\n"))
        for output in self._shown:
            self._show(output)

    def _clear(self, label: str, member: int) -> None:
        if not self._has_front_end:
            return
        earlier, self._shown, self._shown_bytes = self._shown, collections.deque(), 0
        for output in earlier:
            if output.kind != "display":
                self._keep(
                    output._replace(
                        text="".join(f"{line}\n" for line in output.text.split("\n")[:-1] if not line.startswith(label))
                    )
                )
            elif output.member != member:
                self._keep(output)
        self._needs_redraw = True

    def _keep(self, output: _Output) -> None:
        if not output.text:
            return
        self._shown_bytes += len(output.text) + len(output.bundle)
        if self._shown and output.kind == self._shown[-1].kind != "display" and len(self._shown[-1].text) < 65536:
            output = output._replace(text=self._shown.pop().text + output.text)
        self._shown.append(output)
        while len(self._shown) > 1 and (self._shown_bytes > _KEPT_BYTES or len(self._shown) > _KEPT_OUTPUTS):
            dropped = self._shown.popleft()
            self._shown_bytes -= len(dropped.text) + len(dropped.bundle)
            self._forgot_some = True

    def _show(self, output: _Output) -> None:
        if output.kind != "display":
            stream = getattr(sys, output.kind)
            stream.write(output.text)
            stream.flush()
            return
        bundle = json.loads(output.bundle)
        data = bundle["data"]
        if "text/plain" in data and (len(data) == 1 or not self._has_front_end):
            data["text/plain"] = "\n".join(output.text + line for line in str(data["text/plain"]).split("\n"))
        elif not bundle["update"]:
            self._show(_Output("stdout", output.text.rstrip() + "\n"))
        # Ranks that run the same code choose the same id.
        transient = {"display_id": f"{bundle['id']}-{output.member}"} if bundle["id"] else {}
        self._publisher.publish(data, bundle["metadata"], transient=transient, update=bundle["update"])
