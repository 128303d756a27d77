"""Lets a comment or a docstring stand above `%%distributed`, where IPython looks for a cell magic only at the top."""

from __future__ import annotations

import re

_DOCSTRING = r"""[rRuU]?(?P<quotes>"{3}|'{3})(?s:(?!(?P=quotes)).)*(?P=quotes)"""
_BELOW_A_PREAMBLE = re.compile(
    rf"(?P<preamble>(?:[ \t]*(?:#.*|{_DOCSTRING})?[ \t\r]*\n)++)(?P<magic>[ \t]*%%distributed\b.*\n?)"
)


def move_magic_to_top(lines: list[str]) -> list[str]:
    """The lines below it keep their numbers."""
    if not lines or lines[0].startswith("%") or not any("%%distributed" in line for line in lines):
        return lines
    text = "".join(lines)
    if (found := _BELOW_A_PREAMBLE.match(text)) is None:
        return lines
    return f"{found['magic'].strip()}\n{found['preamble']}{text[found.end() :]}".splitlines(keepends=True)
