"""The text of cells, which has to travel with their code for tracebacks, `inspect` and TorchScript."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import io
import linecache
import re
import tokenize
import warnings
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from .computed import computed_names
from .names import annotation_names

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


class Source(NamedTuple):
    """One cell's text, with its file name and what a traceback calls it."""

    filename: str
    label: str
    text: str


labels: dict[str, str] = {}
"""What to call a file in a traceback, such as "Cell In[3]"."""
_label_of_own_cell: Callable[[str], str | None] = labels.get
_texts: dict[str, tuple[Any, str]] = {}


def label_own_cells_with(label_of: Callable[[str], str | None]) -> None:
    """Sets how a file name gets its label. The notebook does so, since its shell knows which cell each file is."""
    global _label_of_own_cell
    _label_of_own_cell = label_of


def label_of_own_cell(filename: str) -> str | None:
    return _label_of_own_cell(filename)


def relabel(source: Source) -> None:
    """Gives the file its latest label, since the same text may run again as another cell."""
    labels[source.filename] = source.label


def file_of(text: str) -> str:
    """The file name for a distributed cell.

    Libraries' caches recognise this form as a notebook's cell, and leave the number in it out of their keys.
    """
    return f"<ipython-input-{zlib.crc32(text.encode(errors='replace')):x}{len(text):x}-distributed>"


def find(filename: str) -> Source | None:
    # Cells are the entries with no modification time: there is no file to check them against.
    # IPython 7 gives them a time, and keeps its own copy.
    old_style = getattr(linecache, "_ipython_cache", {}).get(filename)
    entry: Any = old_style or linecache.cache.get(filename, ())
    if len(entry) != 4 or (entry[1] is not None and old_style is None):
        return None
    # The cache returns the same text object, since a cell is asked for once for each of its functions.
    if _texts.get(filename, (None,))[0] is not entry[2]:
        _texts[filename] = entry[2], "".join(entry[2])
    return Source(filename, labels.get(filename) or label_of_own_cell(filename) or filename, _texts[filename][1])


def remember(source: Source | None) -> None:
    if source is not None and find(source.filename) is None:
        lines = [line + "\n" for line in source.text.removesuffix("\n").split("\n")]
        linecache.cache[source.filename] = (len(source.text), None, lines, source.filename)
        labels[source.filename] = source.label


def find_class(cls: type) -> Source | None:
    """The source of a class, which does not know its file: that of its methods, or else the last cell to define it."""
    methods = [member.__code__.co_filename for member in vars(cls).values() if inspect.isfunction(member)]
    # A class comes from a class statement, or from a call such as namedtuple("Name", ...).
    name = re.escape(cls.__name__)
    statement = re.compile(rf"""^\s*class\s+{name}\b|^{name}\s*=.*\(\s*["']{name}["']""", re.MULTILINE)
    for filename in [*methods, *reversed(list(linecache.cache))]:
        source = find(filename)
        if source is not None and statement.search(source.text):
            return source
    return None


def let_inspect_find_classes() -> None:
    """Patches `inspect`, which looks for every class of `__main__` in one file, though they come from many cells."""
    original = inspect.getfile

    @functools.wraps(original)
    def getfile(target: Any) -> str:
        source = find_class(target) if isinstance(target, type) and target.__module__ == "__main__" else None
        return original(target) if source is None else source.filename

    inspect.getfile = getfile  # type: ignore[assignment]


@functools.lru_cache(maxsize=256)
def _definitions(text: str) -> dict[str, list[Definition]]:
    by_name: dict[str, list[Definition]] = {}
    with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, Definition):
                by_name.setdefault(node.name, []).append(node)
    return by_name


@functools.lru_cache(maxsize=256)
def without_data(source: Source) -> Source:
    """The cell with blanks in place of the texts and comments outside its functions, since it may be stored."""
    kept: set[int] = set()
    lines = source.text.split("\n")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source.text)
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
                start = node.lineno if isinstance(node, ast.Lambda) else first_line(node)
                kept.update(range(start, (node.end_lineno or start) + 1))
        tokens = list(tokenize.generate_tokens(io.StringIO(source.text).readline))
    except (SyntaxError, tokenize.TokenError):
        return source
    for token in tokens:
        (first, start), (last, end), kind = token.start, token.end, tokenize.tok_name[token.type]
        if first in kept or kind not in ("STRING", "COMMENT", "FSTRING_MIDDLE", "TSTRING_MIDDLE"):
            continue
        lines[first - 1 : last] = _blanked(lines[first - 1][:start], kind, last - first, lines[last - 1][end:], end)
    return source._replace(text="\n".join(lines))


def _blanked(before: str, kind: str, more_lines: int, after: str, end: int) -> list[str]:
    """The lines of a token, with nothing in it. What follows the token keeps its column, which is `end`."""
    quote = "" if kind != "STRING" else '"""' if more_lines else '"'
    if not more_lines:
        return [f"{before}{quote}".ljust(end - len(quote)) + quote + after]
    return [before + quote, *[""] * (more_lines - 1), quote.rjust(end) + after]


def first_line(node: Definition) -> int:
    return min(part.lineno for part in (node, *node.decorator_list))


def definition_in(source: Source, name: str, line: int | None = None) -> Definition | None:
    """The statement that defines `name` and starts on `line`, or else the last one of that name."""
    found = [node for node in _definitions(source.text).get(name, ()) if line in (None, first_line(node))]
    return max(found, key=first_line, default=None)


def definition_of(code: Any) -> str | None:
    """A cell's function, or its class with that class's bases, as a text that comments and places do not change."""
    if inspect.isfunction(code):
        places = [(find(code.__code__.co_filename), code.__code__.co_name, code.__code__.co_firstlineno or None)]
    else:
        places = [(find_class(cls), cls.__name__, None) for cls in code.__mro__ if cls.__module__ == "__main__"]
    nodes = [source and definition_in(source, name, line) for source, name, line in places]
    return "\n".join(ast.unparse(node) for node in nodes if node) if nodes and all(nodes) else None


@functools.lru_cache(maxsize=1024)
def annotations_of(source: Source, name: str, line: int | None = None) -> tuple[str, ...]:
    node = definition_in(source, name, line)
    return () if node is None else tuple(annotation_names(node))


@functools.lru_cache(maxsize=1024)
def computed_by(source: Source | None, name: str, line: int) -> tuple[str, ...]:
    """`Usage.computed` for a function. A lambda is judged by its whole cell. Code with no source may read any name."""
    with contextlib.suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
        if source is not None:
            return tuple(computed_names(definition_in(source, name, line) or ast.parse(source.text)))
    return ("",)


def with_labels(traceback: str) -> str:
    for filename, label in labels.items():
        traceback = traceback.replace(f'File "{filename}"', label)
    return traceback
