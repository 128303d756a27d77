"""`{expression}` and `$name` in an option's value."""

from __future__ import annotations

import contextlib
import functools
import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

_FIELD = re.compile(r"\$\$|\{\{|\}\}|\$[^\W\d]\w*(?:\.[^\W\d]\w*)*|\{(?:[^{}]|\{[^{}]*\})*\}")


@contextlib.contextmanager
def expander(shell: Any) -> Iterator[Callable[[str], str]]:
    """Unless the line is refused anyway, this then points out the fields that could not be filled."""
    notices: list[str] = []
    yield functools.partial(_expand, shell.user_ns, notices)
    for notice in notices:
        print(f"[distributed] {notice}", file=sys.stderr)


def _expand(namespace: dict[str, Any], notices: list[str], text: str) -> str:
    """Field by field. IPython's own would leave them all as they are where one fails, and not say so."""
    filled, done = "", 0
    for field in _FIELD.finditer(text):
        if field.start() < done:
            continue
        filled += text[done : field.start()]
        json_end = _end_of_json(text, field.start())
        done = json_end or field.end()
        try:
            filled += text[field.start() : done] if json_end else _fill(namespace, field[0])
        except Exception as error:
            # Not an error, since it may be meant for the script, as in run-{epoch}.pt.
            notices.append(f"{field[0]} is left as it is ({type(error).__name__}: {error})")
            filled += field[0]
    return filled + text[done:]


def _end_of_json(text: str, start: int) -> int | None:
    try:
        return json.JSONDecoder().raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None


def _fill(namespace: dict[str, Any], field: str) -> str:
    if field in ("$$", "{{", "}}"):
        return field[0]
    braced = f"{{{field[1:]}}}" if field[0] == "$" else field
    return eval(f'f"""{braced}"""', namespace.copy())
