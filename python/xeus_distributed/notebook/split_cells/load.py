"""A table of what each process of a split cell is doing, for cells that run long enough to be watched."""

from __future__ import annotations

import contextlib
import html
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ... import _core
from ..environment import environment
from ..front_end.text_table import aligned_lines

if TYPE_CHECKING:
    from ...splitting.patching import PatchedTorch

_FIRST_AFTER, _EVERY = 5, 2
_LOADER_LIMITS = 0.25
_HEADINGS = ("", "share", "memory", "busy")


class LoadTable:
    """Shows each process's share of the work since the cell's start, its memory, and how busy it is.

    The last two are its GPU's figures, or the process's own if it has no GPU.
    """

    def __init__(self, shell: Any) -> None:
        self._publisher, self._id = shell.display_pub, f"load-{os.urandom(8).hex()}"
        self._gpus = _core.GpuWatch()
        self._began_at = time.monotonic()
        self._due_at = self._began_at + _FIRST_AFTER
        self._first_seen: dict[int, tuple[float, float]] = {}
        """By pid, the time and the seconds of processor time."""
        self._has_sampled = self._is_shown = False

    def refresh(self, patched: PatchedTorch, gpus_of_helpers: list[str]) -> None:
        crew = patched.sharer.crew
        if crew is None or not crew.links or (time.monotonic() < self._due_at and self._has_sampled):
            return
        pids, shares = [os.getpid(), *crew.pids], patched.gate.account.parts_of(1 + len(crew.pids))
        if crew.device.type == "cuda":
            uses = self._of_gpus(crew.device.index or 0, gpus_of_helpers)
        else:
            uses = [
                (f"helper {number}" if number else "notebook", *self._of_process(pid))
                for number, pid in enumerate(pids)
            ]
        self._has_sampled = True
        if time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + _EVERY
            rows = [(name, f"{share:.0%}", *rest) for share, (name, *rest) in zip(shares, uses, strict=False)]
            self._show(rows, patched.seconds_in_loaders / (time.monotonic() - self._began_at))

    def _of_gpus(self, own: int, of_helpers: list[str]) -> list[tuple[str, str, str]]:
        samples = self._gpus.latest(environment())
        texts = {
            selector: (f"{_core.format_bytes(used)} of {_core.format_bytes(total)}", "" if busy is None else f"{busy}%")
            for selector, used, total, busy in samples
            if total
        }
        selectors = [samples[own][0] if own < len(samples) else str(own), *of_helpers]
        return [(f"GPU {selector[:12]}", *texts.get(selector, ("", ""))) for selector in selectors]

    def _of_process(self, pid: int) -> tuple[str, str]:
        # A helper may have just died, which the next call reports.
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            now, used = time.monotonic(), (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            since, used_before = self._first_seen.setdefault(pid, (now, used))
            memory = _core.format_bytes(int(fields[21]) * os.sysconf("SC_PAGESIZE"))
            return memory, f"{(used - used_before) / (now - since):.0%}" if now > since else ""
        return "", ""

    def _show(self, rows: list[tuple[str, ...]], waiting: float) -> None:
        loader = f"The loop waits for its DataLoader {waiting:.0%} of the time"
        loader += ", which limits it. Give it more num_workers." if waiting >= _LOADER_LIMITS else "."
        lines = aligned_lines([_HEADINGS, *rows])
        cells = ("".join(f"<td>{html.escape(text)}</td>" for text in row) for row in rows)
        head = "".join(f"<th>{heading}</th>" for heading in _HEADINGS)
        table = f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"
        data = {"text/plain": "\n".join([*lines, loader]), "text/html": f"{table}<div>{loader}</div>"}
        self._publisher.publish(data, {}, transient={"display_id": self._id}, update=self._is_shown)
        self._is_shown = True
