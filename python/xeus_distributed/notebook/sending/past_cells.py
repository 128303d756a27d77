"""What the notebook's earlier cells imported, and which of those imports add to other packages."""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
import sys
import warnings
from collections.abc import Set
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from ...changes.edits import attributes_of
from ...common.installed import is_installed_file
from ...transfer.pickler import Findings
from . import patches

_MOST_SUBMODULES = 30


class PastCells:
    def __init__(self, shell: Any, unread: list[str]) -> None:
        """The caller adds each plain cell to `unread`. IPython's history would not do, since %reset empties it."""
        self._shell, self._unread = shell, unread
        self._modules: dict[str, None] = {}
        self._starred: dict[str, None] = {}

    def catch_up(self) -> None:
        for text in self._unread:
            # A mistyped cell can make IPython's transformer raise almost anything.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
                self._read(ast.parse(self._shell.input_transformer_manager.transform_cell(text)))
        self._unread.clear()

    def _read(self, tree: ast.Module) -> None:
        self._modules.update(dict.fromkeys(patches.imports_in(tree)))
        for node in patches.statements_of(tree.body):
            if isinstance(node, ast.ImportFrom) and node.module and node.names[0].name == "*":
                self._starred[node.module] = None

    def imports_that_add(self, modules: Set[str], findings: list[Findings], attributes: Set[str]) -> list[str]:
        """The notebook's imports that change something in the packages of the `modules`, or in a class that travels."""
        packages = {name.partition(".")[0] for name in modules}
        related = packages - sys.stdlib_module_names
        found = [name for name in self._starred if name.partition(".")[0] in related]
        for name in self._modules if packages else ():
            if name in sys.modules and name not in packages and _changes_one_of(packages, name):
                found.append(name)
        used = set(attributes).union(*(one.attributes for one in findings))
        for cls in {base for one in findings for own in one.library_classes for base in own.__mro__}:
            for member in map(vars(cls).get, used & vars(cls).keys()):
                # A property or a class method holds its function.
                function = getattr(member, "fget", None) or getattr(member, "__func__", member)
                if type(function) is FunctionType and function.__module__ not in (cls.__module__, "__main__"):
                    found.append(function.__module__)
        # No reading of a file finds a patch that a function makes, but the patched module shows whose it is.
        others = {name.partition(".")[0] for name in self._modules} - packages - sys.stdlib_module_names
        for members in (attributes_of(sys.modules.get(name)) or {} for name in modules):
            functions = (one for one in map(members.get, used) if type(one) is FunctionType)
            authors = (str(one.__globals__.get("__name__")) for one in functions)
            found += sorted(one for one in authors if one.partition(".")[0] in others - {"xeus_distributed"})
        return [name for name in dict.fromkeys(found) if name in sys.modules]


def _changes_one_of(packages: Set[str], name: str) -> bool:
    """Whether a module changes a package at its own top level, or at that of the submodules which it imports."""
    if not (parts := _parts_of(name)):
        return False
    # Large packages register with the standard library, and change their own parts, as a matter of course.
    others = packages - sys.stdlib_module_names if is_installed_file(str(sys.modules[name].__file__)) else packages
    # A part that has no name for a package cannot change it, and parsing all of NumPy's parts takes 0.2 s.
    return any(others & named and others & _packages_changed_by(part) for part, named in parts.items())


@functools.cache
def _parts_of(name: str) -> dict[ModuleType, set[str]]:
    """A module and the submodules that it imports, each with the packages that its globals come from."""
    module, top = sys.modules[name], name.partition(".")[0]
    if top in sys.stdlib_module_names or top == "xeus_distributed" or (tree := _tree_of(module)) is None:
        return {}
    inner = (one for one in dict.fromkeys(patches.imports_in(tree, module.__package__)) if one.startswith(f"{name}."))
    parts = [module, *itertools.islice(filter(None, map(sys.modules.get, inner)), _MOST_SUBMODULES)]
    return {part: patches.packages_named_in(vars(part)) for part in parts if issubclass(type(part), ModuleType)}


@functools.cache
def _packages_changed_by(part: ModuleType) -> set[str | None]:
    tree = _tree_of(part)
    return {patches.package_changed_by(change, vars(part)) for change in (patches.changes_in(tree) if tree else ())}


def _tree_of(module: Any) -> ast.Module | None:
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        return ast.parse(Path(vars(module)["__file__"]).read_bytes()) if module.__file__.endswith(".py") else None
    return None
