"""What a standby rank may import ahead of a cell, and what must be unchanged for a cell to take that rank."""

from __future__ import annotations

import ast
import contextlib
import itertools
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from ... import _core
from ...common.cell_format import package_for
from ...common.installed import is_installed_file
from ...state import generators, settings
from ..sending import own_modules


def leading_imports(options: _core.Options, sent_modules: list[str], statements: list[ast.stmt]) -> list[str]:
    """The imports that a cold rank would run first, up to the first code that is not an installed package's."""
    # Importing torch_xla can take the TPU.
    if options.init == "xla":
        return []
    # A rank runs the imports that the notebook has loaded first, ahead of the cell.
    of_cell = sorted(_imports_at_top(statements), key=lambda entry: not _is_loaded(entry))
    found = itertools.takewhile(bool, _through_own_modules([*sent_modules, *of_cell], set()))
    # The standard library imports too quickly to be worth waiting processes.
    entries = [entry for entry in found if entry and package_of(entry) not in sys.stdlib_module_names]
    return before_state(options, [package_for(options.init), *entries] if options.init else entries)


def before_state(options: _core.Options, entries: list[str]) -> list[str]:
    """A package that the notebook has not imported comes after the notebook's seeds and settings, and may use them."""
    of_runtime = package_for(options.init) if options.init else ""
    early = list(itertools.takewhile(lambda entry: entry == of_runtime or _is_loaded(entry), entries))
    is_held_back = len(early) < len(entries) and options.state and _has_state_that_changes_numbers()
    return list(dict.fromkeys(early if is_held_back else entries))


def _is_loaded(entry: str | None) -> bool:
    return entry is not None and entry.partition(":")[0] in sys.modules


def _has_state_that_changes_numbers() -> bool:
    return bool(generators.seedings()) or any(one.module in ("torch", "jax", "keras") for _, one in settings.entries())


def _through_own_modules(entries: Iterable[str | None], seen: set[str]) -> Iterator[str | None]:
    """Puts the first imports of each of the user's modules in its place. None stands for any other code."""
    for entry in entries:
        if entry is None or own_modules.is_installed(package_of(entry)):
            yield entry
            continue
        module, _, name = entry.partition(":")
        for one in itertools.accumulate(module.split("."), "{}.{}".format):
            if one not in seen:
                seen.add(one)
                yield from _through_own_modules(_start_of(one), seen)
        if name and own_modules.find(f"{module}.{name}") is not None:
            yield from _through_own_modules([f"{module}.{name}"], seen)


def _start_of(module: str) -> Iterator[str | None]:
    spec = own_modules.find(module)
    if spec is not None and spec.origin is None:
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(Path(spec and spec.origin or "").read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        yield None
    else:
        yield from _imports_at_top(statements, spec and spec.parent or "")


def is_the_users(module: str) -> bool:
    return not own_modules.is_installed(package_of(module))


def package_of(entry: str) -> str:
    return entry.partition(":")[0].partition(".")[0]


def modules_at_top(statements: list[ast.stmt]) -> list[str]:
    return [entry.partition(":")[0] for entry in _imports_at_top(statements) if entry]


def _imports_at_top(statements: list[ast.stmt], package: str = "") -> Iterator[str | None]:
    """The imports that the statements start with, and then None if other code follows."""
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and (
            module := next(own_modules.imported_by(statement, package), "")
        ):
            yield from (f"{module}:{alias.name}" for alias in statement.names)
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            yield None
            return


def fingerprint() -> str:
    """A text that stands for what a new process's imports would find."""
    return ascii([_contents(os.fspath(entry) or ".") for entry in sys.path])


def _contents(folder: str) -> object:
    with contextlib.suppress(OSError):
        # Installing, upgrading or removing a package changes its folder's time.
        if is_installed_file(os.path.join(folder, "")) or not os.path.isdir(folder):
            return os.stat(folder).st_mtime_ns
        # The user's folders change with every checkpoint. Only a module that could shadow an installed one matters.
        with os.scandir(folder) as entries:
            return sorted(
                entry.name
                for entry in entries
                if entry.name.endswith((".py", ".so", ".dist-info"))
                or (entry.is_dir() and os.path.exists(f"{entry.path}/__init__.py"))
            )
    return None
