"""What stands for the notebook in an exported script: imports, definitions and values, in an order that runs."""

from __future__ import annotations

import ast
import builtins
import inspect
import io
import itertools
import linecache
import pickle
import re
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from IPython.core.error import UsageError

from ..notebook.body import Body
from ..notebook.outgoing import Selection
from ..transfer import sources, survey
from ..transfer.names import names_of_node
from ..transfer.pickler import lookup
from . import drift

_LONGEST_LITERAL = 500


class Prelude:
    def __init__(self, selection: Selection, body: Body, data_file: str) -> None:
        self._values, self._surveys = selection.values, selection.surveys
        self._flags = body.flags
        self._data_file = data_file
        self._stream = io.BytesIO()
        # One pickler for all the data, so that objects shared between names stay shared.
        self._pickler = pickle.Pickler(self._stream, protocol=5)
        self._imports: dict[str, None] = {}
        self._blocks: list[str] = []
        self._problems: list[str] = []
        self._done: set[str] = set()
        self._unfinished: set[str] = set()
        for name in self._values:
            if name in self._surveys:
                self._add(name)
        if self._problems:
            raise UsageError("cannot export " + "; nor ".join(self._problems))
        self._add_submodules(body)
        self.data = self._stream.getvalue()
        self.text = "\n".join(["\n".join(self._imports), "", *self._blocks]).strip().replace("\n\n\n\n\n", "\n\n\n")

    def _add(self, name: str) -> None:
        if name in self._done or name not in self._values:
            return
        self._done.add(name)
        value = self._values[name]
        self._unfinished.add(name)
        try:
            if (statement := _import_of(name, value)) is not None:
                self._imports[statement] = None
            elif _is_literal(value) and not self._shares_a_container(name):
                self._blocks.append(f"{name} = {value!r}")
            elif (found := _statement_of(name, value)) is not None:
                self._add_statement(name, *found)
            else:
                self._add_data(name, value)
        except drift.Drift as error:
            self._problems.append(f"`{name}`: {error}")
        self._unfinished.discard(name)

    def _shares_a_container(self, name: str) -> bool:
        """Two literals would be two objects."""
        own = set(_containers(self._values[name]))
        return bool(own) and any(
            own.intersection(_containers(self._values[other])) for other in self._surveys if other != name
        )

    def _add_statement(self, name: str, node: ast.stmt, source: sources.Source) -> None:
        used = names_of_node(node, self._flags)
        for other in used.now:
            if other not in self._values and other not in vars(builtins) and not other.startswith("__"):
                raise drift.Drift(f"its definition reads `{other}`, which the notebook no longer has")
            self._add(other)
        for decorator in getattr(node, "decorator_list", ()):
            for helper in set(names_of_node(decorator).now) & self._values.keys():
                if self._unfinished & survey.survey(self._values[helper]).findings.needs.keys():
                    raise drift.Drift(f"its decorator `{helper}` uses a value that holds it")
        start = sources.first_line(node) if isinstance(node, sources.Definition) else node.lineno
        text = "\n".join(source.text.split("\n")[start - 1 : node.end_lineno])
        self._blocks.append(f"\n\n{text}\n\n" if isinstance(node, sources.Definition) else ast.unparse(node))
        self._blocks += drift.corrections(name, self._values[name], node, self._values, _is_literal)
        self._unfinished.discard(name)
        for other in used.later:
            if other in self._surveys:
                self._add(other)

    def _add_data(self, name: str, value: Any) -> None:
        try:
            # Ordinary pickle names classes and functions, so the script must have defined them by then.
            for other in (self._surveys.get(name) or survey.survey(value)).findings.aliases:
                self._add(other)
                if other in self._unfinished:
                    raise pickle.PicklingError(f"it holds `{other}`, which cannot be defined before it")
            is_first = self._stream.tell() == 0
            self._pickler.dump(value)
        except Exception as error:
            self._problems.append(f"`{name}`, which is neither a top-level definition nor picklable ({error})")
            return
        if is_first:
            self._imports.update(dict.fromkeys(["import io", "import pathlib", "import pickle"]))
            self._blocks.append(
                "_data = "
                f"pickle.Unpickler(io.BytesIO(pathlib.Path(__file__).with_name({self._data_file!r}).read_bytes()))"
            )
        self._blocks.append(f"{name} = _data.load()")

    def _add_submodules(self, body: Body) -> None:
        """`import xml.dom` binds only `xml`."""
        packages = [found for name, found in self._surveys.items() if isinstance(self._values[name], ModuleType)]
        attributes = body.usage.attributes.union(*(found.findings.attributes for found in self._surveys.values()))
        own = {module for found in packages for module in found.findings.modules}
        for module in survey.imports_of(packages, attributes):
            top = module.partition(".")[0]
            if (
                module not in own
                and self._values.get(top, sys.modules[top]) is sys.modules[top]
                and _needs_own_import(module)
            ):
                self._imports[f"import {module}"] = None


def _needs_own_import(module: str) -> bool:
    """Whether some cell imported it by name. Any other came with its package."""
    cells = filter(None, map(sources.find, list(linecache.cache)))
    statement = re.compile(rf"^\s*(import|from)\b.*[\s,]{re.escape(module)}(?![\w.])", re.MULTILINE)
    return any(statement.search(source.text) for source in cells)


def _import_of(name: str, value: Any) -> str | None:
    if isinstance(value, ModuleType):
        return f"import {name}" if value.__name__ == name else f"import {value.__name__} as {name}"
    module, own_name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if not isinstance(module, str) or not isinstance(own_name, str) or module == "__main__":
        return None
    # The shortest path is the public one: torch.utils.data, not torch.utils.data.dataloader.
    parts = module.split(".")
    for owner in (".".join(parts[:length]) for length in range(1, len(parts) + 1)):
        if lookup(sys.modules.get(owner), own_name) is value:
            return f"from {owner} import {own_name}" + ("" if own_name == name else f" as {name}")
    return None


def _is_literal(value: Any, depth: int = 0) -> bool:
    kind = type(value)
    if kind in (list, tuple, set, dict):
        items = [*value, *value.values()] if kind is dict else value
        return (
            depth < 4
            and len(value) <= 50
            and all(_is_literal(item, depth + 1) for item in items)
            and len(repr(value)) <= _LONGEST_LITERAL
        )
    if kind is float:
        return abs(value) < float("inf")
    if kind in (str, bytes):
        return len(value) <= _LONGEST_LITERAL
    return value is None or kind is bool or (kind is int and value.bit_length() <= 256)


def _containers(value: Any, depth: int = 0) -> Iterator[int]:
    """The ids of the small lists, sets and dictionaries near the top of a value."""
    if type(value) in (list, set, dict):
        yield id(value)
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    if not isinstance(value, ModuleType | type) and isinstance(getattr(value, "__dict__", None), dict):
        parts = vars(value).values()
    for part in itertools.islice(parts, 100 if depth < 3 else 0):
        yield from _containers(part, depth + 1)


def _statement_of(name: str, value: Any) -> tuple[ast.stmt, sources.Source] | None:
    """The top-level statement of a cell that made this function or class under this name."""
    if isinstance(value, type):
        source, line = sources.find_class(value) if value.__module__ == "__main__" else None, None
    else:
        function = (
            inspect.unwrap(value) if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()) else value
        )
        if not isinstance(function, FunctionType):
            return None
        source, line = sources.find(function.__code__.co_filename), function.__code__.co_firstlineno
    if source is None:
        return None
    for node in reversed(ast.parse(source.text).body):
        if isinstance(node, sources.Definition):
            if node.name == name and line in (None, sources.first_line(node)):
                return node, source
        elif (
            isinstance(value, type)
            and isinstance(node, ast.Assign)
            and ast.unparse(node.targets[0]) == name == value.__name__
        ) or (
            isinstance(node, ast.Assign)
            and isinstance(node.value, ast.Lambda)
            and node.value.lineno == line
            and ast.unparse(node.targets[0]) == name
        ):
            return node, source
    return None
