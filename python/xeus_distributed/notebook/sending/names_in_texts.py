"""The notebook's names inside a query, a formula or an expression, which a library looks up in its caller's frame.

Which call does that cannot be seen beforehand, so a text's own grammar and the value's kind decide. A name that is
missed is an error in the ranks, and one too many costs only its sending.
"""

from __future__ import annotations

import ast
import functools
import re
import warnings
from collections.abc import Collection, Iterator, Mapping, Set
from types import FunctionType, ModuleType
from typing import Any

_LONGEST_EXPRESSION = 2000
_WORD = re.compile(r"[^\W\d]\w*")
_QUERY = re.compile(r"\bselect\b|^\W*(from|describe|summarize|pivot|unpivot)\b", re.IGNORECASE)
_SOURCES = re.compile(r"\b(?:from|join|describe|summarize|pivot|unpivot)\b(.*)", re.IGNORECASE | re.DOTALL)
_PATH_OR_LABEL = re.compile(r"[\w./~-]*")


def find(texts: Collection[str], values: Mapping[str, Any], assigned: Set[str]) -> Iterator[str]:
    """The notebook's names that the texts may refer to. `assigned` are the names that the cell binds itself."""
    if any(map(_QUERY.search, texts)):
        yield from (name for name in _possible_tables(texts) if name in values and _is_table(values[name]))
    for text in texts:
        operands, called = _names_in_expression(text)
        # A formula also names its frame's columns. Any other text with an unknown word is prose.
        if "~" in text or all(name in values or name in assigned for name in operands):
            yield from (name for name in operands if name in values and _is_operand(values[name]))
            yield from (name for name in called if isinstance(values.get(name), FunctionType | ModuleType))


def _possible_tables(texts: Collection[str]) -> Iterator[str]:
    # An f-string's query comes in pieces, and one that breaks off at its table takes the name from another text.
    takes_name = any(re.search(r"\b(from|join)\W*$", text, re.IGNORECASE) for text in texts)
    for text in texts:
        if takes_name and text.isidentifier():
            yield text
        elif (sources := _SOURCES.search(text)) and (_QUERY.search(text) or not text[:1].isalpha()):
            yield from _WORD.findall(sources[1])


@functools.lru_cache(maxsize=4096)
def _names_in_expression(text: str) -> tuple[set[str], set[str]]:
    """The operands, and the names through which something is called. Both are empty for any other text."""
    if len(text) > _LONGEST_EXPRESSION or (_PATH_OR_LABEL.fullmatch(text) and not re.search(r"\w~\w", text)):
        return set(), set()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text.strip().replace("~", "+").replace(":", "*"), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return set(), set()
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    called = {name for name in names if re.search(rf"\b{name}[\w.]*\(", text)}
    return names - called, called


def _is_table(value: Any) -> bool:
    """Looks only at the value's type, so that none of the value's own code runs."""
    kind = type(value)
    return any(hasattr(kind, name) for name in ("columns", "schema", "__array_interface__"))


def _is_operand(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, int | float | complex | list | tuple) or hasattr(kind, "__array__")
