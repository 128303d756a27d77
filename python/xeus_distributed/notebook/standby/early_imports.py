"""What a template may import ahead of a cell, without changing what the cell computes."""

from __future__ import annotations

import ast
import itertools
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ... import _core
from ...changes.edits import attributes_of
from ...common.cell_format import package_for
from ...common.import_entries import package_of
from ...common.import_statements import imported_by
from ...state import generators, settings
from ..sending import own_modules

_SETS_VARIABLES = re.compile(r"environ\[[^]]*\]\s*=[^=]|environ\.(update|setdefault|pop)\(|putenv\(|load_dotenv\(")
_library_tests: list[Callable[[str], bool]] = []


def why_cold(options: _core.Options, text: str) -> str:
    """Why the cell's ranks must not come from templates, or nothing."""
    if not options.standby:
        return "it had standby=off"
    if found := _SETS_VARIABLES.search(text):
        for package in re.findall(r"^\s*(?:import|from)\s+(\w+)", text[found.end() :], re.MULTILINE):
            if package in sys.modules and package not in sys.stdlib_module_names and not is_the_users(package):
                return f"it sets a variable before it imports {package}, which may read the variable as it loads"
    return ""


def leading_imports(
    options: _core.Options, sent_modules: list[str], statements: list[ast.stmt], has_edits: bool = False
) -> list[str]:
    """The imports that a cold rank would run first, up to the first code that is not an installed package's."""
    # Importing torch_xla can take the TPU.
    if options.init == "xla":
        return []
    # A rank runs the imports that the notebook has loaded first, ahead of the cell.
    of_cell = sorted(_imports_at_top(statements), key=lambda entry: not _is_loaded(entry))
    found = itertools.takewhile(bool, _through_own_modules([*sent_modules, *of_cell], set()))
    # The standard library imports too quickly to be worth a layer of a template.
    entries = [entry for entry in found if entry and package_of(entry) not in sys.stdlib_module_names]
    return before_state(options, [package_for(options.init), *entries] if options.init else entries, has_edits)


def names_in_modules(modules: list[str], values: Iterable[object]) -> list[str]:
    """The entries of the functions and classes that a rank takes from these modules, ahead of the cell's imports."""
    taken = {id(value) for value in values if callable(value)}
    return [
        f"{module}:{name}"
        for module in modules
        if taken and not is_the_users(module)
        for name, value in list((attributes_of(sys.modules.get(module)) or {}).items())
        if id(value) in taken
    ]


def before_state(options: _core.Options, entries: list[str], has_edits: bool = False) -> list[str]:
    """The entries that may be imported before the notebook's seeds, settings and edits are in place.

    A package that the notebook has not imported may use those as it loads, so the list may end before it.
    """
    of_runtime = package_for(options.init) if options.init else ""
    early = list(itertools.takewhile(lambda entry: entry == of_runtime or _is_loaded(entry), entries))
    is_held_back = len(early) < len(entries) and options.state and (has_edits or _has_state_that_changes_numbers())
    return list(dict.fromkeys(early if is_held_back else entries))


def _is_loaded(entry: str | None) -> bool:
    return entry is not None and entry.partition(":")[0] in sys.modules


def _has_state_that_changes_numbers() -> bool:
    return bool(generators.seedings()) or any(
        entry.module in ("torch", "jax", "keras") for _, entry in settings.entries()
    )


def _through_own_modules(entries: Iterable[str | None], seen: set[str]) -> Iterator[str | None]:
    """Puts the first imports of each of the user's modules in its place. None stands for any other code."""
    for entry in entries:
        if entry is None or not is_the_users(entry):
            yield entry
            continue
        module, _, name = entry.partition(":")
        for prefix in itertools.accumulate(module.split("."), "{}.{}".format):
            if prefix not in seen:
                seen.add(prefix)
                yield from _through_own_modules(_first_imports_of(prefix), seen)
        if name and own_modules.find(f"{module}.{name}") is not None:
            yield from _through_own_modules([f"{module}.{name}"], seen)


def _first_imports_of(module: str) -> Iterator[str | None]:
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
    package = package_of(module)
    return not (own_modules.is_installed(package) or any(is_library(package) for is_library in _library_tests))


def recognise_libraries_with(is_library: Callable[[str], bool]) -> None:
    """`is_library` tells the packages in the user's folders that a template may import."""
    _library_tests[:] = [is_library]


def modules_at_top(statements: list[ast.stmt]) -> list[str]:
    return [entry.partition(":")[0] for entry in _imports_at_top(statements) if entry]


def _imports_at_top(statements: list[ast.stmt], package: str = "") -> Iterator[str | None]:
    """The imports that the statements start with, and then None if other code follows."""
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and (module := next(imported_by(statement, package), "")):
            yield from (f"{module}:{alias.name}" for alias in statement.names)
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):
            yield None
            return
