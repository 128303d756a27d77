"""IPython takes only a cell's first line for a magic's. Ours may have comments above it, and go on below."""

from __future__ import annotations

import re

_DOCSTRING = r"""[rRuU]?(?P<quotes>"{3}|'{3})(?s:(?!(?P=quotes)).)*(?P=quotes)"""
_MAGIC = r"[ \t]*%%distributed\b(?:.*\\[ \t\r]*\n)*.*\n?"
_BELOW_A_PREAMBLE = re.compile(rf"(?P<preamble>(?:[ \t]*(?:#.*|{_DOCSTRING})?[ \t\r]*\n)++)(?P<magic>{_MAGIC})")


def move_magic_to_top(lines: list[str]) -> list[str]:
    """Moves the magic's line above the comments or docstring before it. The lines further down keep their numbers."""
    if not lines or lines[0].startswith("%") or not any("%%distributed" in line for line in lines):
        return lines
    text = "".join(lines)
    if (found := _BELOW_A_PREAMBLE.match(text)) is None:
        return lines
    return f"{found['magic'].strip()}\n{found['preamble']}{text[found.end() :]}".splitlines(keepends=True)


def join_continued(line: str, cell: str) -> tuple[str, str]:
    """A backslash continues the options, unless it ends a comment. Empty lines keep the cell's line numbers."""
    moved = 0
    while line.rstrip().endswith("\\") and not re.search(r"(^|\s)#[^'\"]*$", line):
        following, _, cell = cell.partition("\n")
        line, moved = f"{line.rstrip()[:-1]} {following}", moved + 1
    return line, "\n" * moved + cell
