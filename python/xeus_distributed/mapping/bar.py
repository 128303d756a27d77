"""The progress bar of a map: one line for all its ranks."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from .team import Team

_REDRAW_SECONDS = 0.3
_WIDTH = 30


@contextlib.contextmanager
def shown(team: Team, total: int, taken_over: int) -> Iterator[None]:
    """A thread draws the line, so that it moves while this rank is in a long batch. A quick map draws none."""
    began_at, is_over, has_drawn = time.monotonic(), threading.Event(), threading.Event()

    def draw(end: str = "") -> None:
        _, done, failed = team.claim(0)
        seconds, count = time.monotonic() - began_at, taken_over + done + failed
        left = _clock(seconds * (total - count) / (done + failed)) if done + failed else "?"
        bar = ("█" * (_WIDTH * count // total)).ljust(_WIDTH)
        failures = f", {failed} failed" if failed else ""
        sys.stderr.write(
            f"\rmap: {100 * count // total:3}%|{bar}| {count}/{total} [{_clock(seconds)}<{left}{failures}]{end}"
        )
        sys.stderr.flush()
        has_drawn.set()

    def keep_drawing() -> None:
        while not is_over.wait(_REDRAW_SECONDS):
            draw()

    drawing = threading.Thread(target=keep_drawing, daemon=True)
    drawing.start()
    try:
        yield
    except BaseException:
        sys.stderr.write("\n" if has_drawn.is_set() else "")
        raise
    finally:
        is_over.set()
    drawing.join()
    if has_drawn.is_set():
        draw("\n")


def _clock(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes:02}:{rest:02}"
