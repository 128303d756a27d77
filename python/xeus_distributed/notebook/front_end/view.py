"""Shows the core's output in the cell, through whichever kernel is running."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

from .folded_warnings import FoldedWarnings

_WIDGET = "application/vnd.jupyter.widget-view+json"


class View:
    """The output area of one cell: the ranks' lines and displays, our notices, and one panel that is redrawn."""

    def __init__(self, shell: Any, folds_warnings: bool = False) -> None:
        self.shell, self._publisher = shell, shell.display_pub
        self.has_front_end = getattr(shell, "kernel", None) is not None
        self.notices = ""
        """The cell's notices so far, which the core shows again when it redraws the cell."""
        self._panel_id: str | None = None
        self._panel_text = ""
        self._has_failed = False
        self._warnings = FoldedWarnings(self._publisher) if folds_warnings and self.has_front_end else None

    def show(self, outputs: list[tuple[str, str, str, int]]) -> None:
        for kind, text, detail, task in outputs:
            with self.despite_errors():
                if kind == "live":
                    self.show_panel(text, detail)
                elif kind == "clear":
                    self._panel_id = None
                    self._warnings = self._warnings and FoldedWarnings(self._publisher)
                    # Waiting avoids a flicker, but clears nothing until more is shown.
                    self._publisher.clear_output(wait=any(output[1] for output in outputs))
                elif kind == "display":
                    self._display(text, json.loads(detail), task)
                elif kind == "still":
                    if self.has_front_end:
                        self._publisher.publish({"text/plain": text, "text/html": detail}, {})
                elif kind == "stderr" and self._warnings is not None:
                    _write(kind, self._warnings.take_from(text))
                elif kind != "prompt":
                    _write(kind, text)

    @contextlib.contextmanager
    def despite_errors(self) -> Iterator[None]:
        """A failure to show something must not end the ranks, so the first failure only gives a notice."""
        try:
            yield
        except Exception as error:
            if not self._has_failed:
                self._has_failed = True
                self.notice(f"some output could not be shown ({type(error).__name__}: {error}); the ranks go on")

    def notice(self, text: str) -> None:
        line = f"[distributed] {text}\n"
        self.notices += line
        # The notice may be about a broken stream, and failing to write it must not end the ranks either.
        with contextlib.suppress(Exception):
            _write("stderr", line)

    def show_panel(self, text: str, html: str = "") -> None:
        self._panel_text = text
        is_update = self._panel_id is not None
        if self.has_front_end and (text or is_update):
            self._panel_id = self._panel_id or os.urandom(8).hex()
            data = {"text/plain": text, **({"text/html": html} if html else {})}
            self._publisher.publish(data, {}, transient={"display_id": self._panel_id}, update=is_update)

    def finish(self) -> None:
        """Prints the last panel in a terminal, which cannot redraw one."""
        if not self.has_front_end and self._panel_text:
            self.show([("stdout", f"{self._panel_text}\n", "", 0)])

    def _display(self, label: str, bundle: dict[str, Any], task: int) -> None:
        data = bundle["data"]
        if _WIDGET in data:
            from .widgets import with_other_ids

            data[_WIDGET] = with_other_ids(data[_WIDGET])
        if "text/plain" in data and (len(data) == 1 or not self.has_front_end):
            data["text/plain"] = "\n".join(label + line for line in str(data["text/plain"]).split("\n"))
        elif not bundle["update"]:
            _write("stdout", label.rstrip() + "\n")
        # Ranks that run the same code choose the same id.
        transient = {"display_id": f"{bundle['id']}-{task}"} if bundle["id"] else {}
        self._publisher.publish(data, bundle["metadata"], transient=transient, update=bundle["update"])


def _write(name: str, text: str) -> None:
    stream = getattr(sys, name)
    stream.write(text)
    stream.flush()
