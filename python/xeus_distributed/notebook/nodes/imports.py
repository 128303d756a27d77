"""Follows a cell's imports through the user's own modules to the installed packages, without running any."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

from ...node.manifest import Package
from ..sending import own_modules


def follow(imported: Mapping[str, bool]) -> tuple[list[Package], dict[str, Path]]:
    """The installed packages, and the user's files and whole packages by name."""
    packages: dict[str, bool] = {}
    own: dict[str, Path] = {}
    seen: dict[str, bool] = {}
    pending = list(imported.items())
    for name, is_certain in pending:
        top, parent = name.partition(".")[0], name.rpartition(".")[0]
        if top in (*sys.stdlib_module_names, "__main__", "xeus_distributed") or seen.get(name, -1) >= is_certain:
            continue
        seen[name] = is_certain
        if own_modules.is_installed(top):
            packages[top] = packages.get(top, False) or is_certain
            continue
        if parent:
            pending.append((parent, is_certain))
        if (spec := own_modules.find(name)) is not None and spec.origin and os.path.isfile(spec.origin):
            file = Path(os.path.abspath(spec.origin))
            own[name] = file if spec.submodule_search_locations is None else file.parent
            text = file.read_bytes() if file.suffix == ".py" else b""
            pending += [
                (module, is_certain and at_top) for module, at_top in own_modules.imports_in(text, spec.parent or "")
            ]
    # A folder without an __init__.py may hold anything, so only what is imported from it goes.
    outermost = {name: own[name] for name in sorted(own) if not any(name.startswith(f"{other}.") for other in own)}
    return [_describe(name, packages[name]) for name in sorted(packages)], outermost


def _describe(module: str, is_certain: bool) -> Package:
    for name in _candidates(module):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return {"module": module, "distribution": name, "version": metadata.version(name), "is_certain": is_certain}
    return {"module": module, "distribution": "", "version": "", "is_certain": is_certain}


def _candidates(module: str) -> Iterator[str]:
    yield module
    # `_distributions` reads every package's list of files, so it comes second.
    if len(owners := set(_distributions().get(module, ()))) == 1:
        yield from owners


_distributions = functools.cache(metadata.packages_distributions)
