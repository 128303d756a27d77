"""What a standby rank may import ahead of a cell, and what must be unchanged for a cell to take it."""

from __future__ import annotations

import ast
import contextlib
import os
import sys
from collections.abc import Iterator

from ..cell_format import package_for
from ..installed import is_installed_file
from . import own_modules


def leading_imports(init: str, sent_modules: list[str], statements: list[ast.stmt]) -> list[str]:
    """The imports that a cold rank would run first, up to the first thing that is not an installed package's import."""
    entries = []
    of_runtime = [package_for(init)] if init else []
    # Importing torch_xla can take the TPU.
    for entry in [] if init == "xla" else [*of_runtime, *sent_modules, *_imports_at_top(statements)]:
        if not own_modules.is_installed(_package_of(entry)):
            break
        entries.append(entry)
    # The standard library imports too quickly to be worth waiting processes.
    return (
        list(dict.fromkeys(entries))
        if any(_package_of(entry) not in sys.stdlib_module_names for entry in entries)
        else []
    )


def _package_of(entry: str) -> str:
    return entry.partition(":")[0].partition(".")[0]


def modules_at_top(statements: list[ast.stmt]) -> list[str]:
    return [entry.partition(":")[0] for entry in _imports_at_top(statements)]


def _imports_at_top(statements: list[ast.stmt]) -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.level == 0:
            yield from (f"{statement.module}:{alias.name}" for alias in statement.names)
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            return


def fingerprint() -> str:
    """What a new process's imports would find."""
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
