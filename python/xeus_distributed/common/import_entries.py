"""An import as the notebook names it to a template: "module", or "module:name" for `from module import name`."""

from __future__ import annotations

import sys
from collections.abc import Iterable


def package_of(entry: str) -> str:
    return entry.partition(":")[0].partition(".")[0]


def packages_of(entries: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(package_of, entries)))


def is_loaded(entry: str) -> bool:
    """Whether running the import would certainly load nothing. A lazy module's name counts once it has been read."""
    module, _, name = entry.partition(":")
    return module in sys.modules and (name in ("", "*") or name in getattr(sys.modules[module], "__dict__", ()))


def run(entry: str) -> None:
    module, _, name = entry.partition(":")
    loaded = __import__(module, fromlist=[name] if name else [])
    if name not in ("", "*"):
        getattr(loaded, name)
