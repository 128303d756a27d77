"""`{expression}` and `$name` in an option's value."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

_TOKEN = re.compile(
    r"""(?P<object> \{ (?= \s* (?: \} | (?: "[^"]*" | '[^']*' ) \s* : ) ) )
      | (?P<escape> \$\$ | \{\{ | \}\} )
      | \$ (?P<name> [^\W\d]\w* (?: \. [^\W\d]\w* )* )
      | \{ (?P<expression> (?: [^{}] | \{ [^{}]* \} )* ) \}
      | .""",
    re.VERBOSE | re.DOTALL,
)


@contextlib.contextmanager
def expander(shell: Any) -> Iterator[Callable[[str], str]]:
    """Unless the line is refused anyway, this then points out the fields that could not be filled."""
    notices: list[str] = []
    yield functools.partial(_expand, shell.user_ns, notices)
    for notice in notices:
        print(f"[distributed] {notice}", file=sys.stderr)


def _expand(namespace: dict[str, Any], notices: list[str], text: str) -> str:
    """Field by field. IPython's own would leave them all as they are where one fails, and not say so."""
    parts: list[str] = []
    at = open_objects = 0
    while token := _TOKEN.match(text, at):
        part, field = token[0], token["name"] or token["expression"]
        # The braces of JSON are text, two closing ones in a row included.
        if open_objects and part.startswith("}"):
            open_objects -= 1
            parts.append("}")
            at += 1
            continue
        open_objects += bool(token["object"])
        try:
            parts.append(eval(f'f"""{{{field}}}"""', namespace.copy()) if field else part[0])
        except Exception as error:
            # This is no error, since it may be meant for the script, as in run-{epoch}.pt.
            notices.append(f"{part} is left as it is ({type(error).__name__}: {error})")
            parts.append(part)
        at = token.end()
    return "".join(parts)
