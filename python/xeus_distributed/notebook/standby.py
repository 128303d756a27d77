"""What a standby rank may import ahead of a cell, and what must be unchanged for a cell to take it."""

from __future__ import annotations

import ast
import contextlib
import itertools
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..cell_format import package_for
from ..installed import is_installed_file
from . import own_modules


def leading_imports(init: str, sent_modules: list[str], statements: list[ast.stmt]) -> list[str]:
    """The imports that a cold rank would run first, up to the first code that is not an installed package's."""
    entries = []
    of_runtime = [package_for(init)] if init else []
    # Importing torch_xla can take the TPU.
    for entry in _through_own_modules(
        [] if init == "xla" else [*of_runtime, *sent_modules, *_imports_at_top(statements)], set()
    ):
        if entry is None:
            break
        entries.append(entry)
    # The standard library imports too quickly to be worth waiting processes.
    return (
        list(dict.fromkeys(entries))
        if any(package_of(entry) not in sys.stdlib_module_names for entry in entries)
        else []
    )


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
    """It ends with None if other code follows."""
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
