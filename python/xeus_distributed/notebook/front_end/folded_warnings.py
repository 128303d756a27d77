"""Takes libraries' warnings out of the ranks' stderr, and keeps them in one block that opens at a click."""

from __future__ import annotations

import html
import os
import re
from typing import Any

_LABEL = r"\[(?:rank|trial)s? [^\]]*\] "
# The core ends a cell with a count of each warning that came again, or that a slow rank wrote after the others.
_COUNT = r"\([\d,]+ more times?\) "
# Python writes the message, which may have several lines, and then the line of code with an indent.
_WARNING = re.compile(
    rf"^(?P<label>{_LABEL})(?P<count>{_COUNT})?(?:\[rank\d+\]: ?)?/[^\n:]*-packages/[^\n:]*:\d+: \w*Warning: .*\n"
    r"(?:(?:(?P=label)(?!/|  \S).*\n){0,12}(?P=label)  \S.*\n)?",
    re.MULTILINE,
)
_MOST_WARNINGS = 100


class FoldedWarnings:
    def __init__(self, publisher: Any) -> None:
        self._publisher, self._id = publisher, f"warnings-{os.urandom(8).hex()}"
        self._lines = ""
        self._count = 0

    def take_from(self, text: str) -> str:
        """Returns the rest of the text. A warning that names a line of the user's code stays."""
        if not (found := list(_WARNING.finditer(text))) or self._count >= _MOST_WARNINGS:
            return text
        is_update = bool(self._lines)
        self._lines += "".join(match[0] for match in found)
        self._count += sum(not match["count"] for match in found)
        count, lines = max(self._count, 1), self._lines
        summary = f"{count} warning{'s' if count > 1 else ''} from libraries"
        block = f'<details style="opacity:.7"><summary>{summary}</summary><pre>{html.escape(lines)}</pre></details>'
        data = {"text/plain": lines.rstrip(), "text/html": block}
        self._publisher.publish(data, {}, transient={"display_id": self._id}, update=is_update)
        return _WARNING.sub("", text)
