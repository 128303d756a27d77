"""Lines of advice for the cell whose code is running, from code that may be in the notebook or in a rank."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterable, Iterator

Show = Callable[[str], object]


@functools.cache
def _print_once(text: str) -> None:
    print(f"[distributed] {text}", file=sys.stderr)


_default: Show = _print_once
_of_context: contextvars.ContextVar[Show] = contextvars.ContextVar("notices")


def say(text: str) -> None:
    _of_context.get(_default)(text)


def send_by_default_to(show: Show) -> None:
    global _default
    _default = show


@contextlib.contextmanager
def sent_to(show: Show) -> Iterator[None]:
    """Each text that is said in the block is shown once. Other threads and tasks are not affected."""
    token = _of_context.set(functools.cache(show))
    try:
        yield
    finally:
        _of_context.reset(token)
        begin_anew()


def begin_anew() -> None:
    """Lets a new cell say what an earlier one has said."""
    _print_once.cache_clear()


def discarded() -> contextlib.AbstractContextManager[None]:
    """For a block that only tries something out, and so has nothing to tell the user."""
    return sent_to(lambda _text: None)


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f"`{name}`" for name in names)
