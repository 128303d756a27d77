"""Digests of the user's files behind an import, which is not run for this."""

from __future__ import annotations

import contextlib
import importlib.util
import re
from pathlib import Path

from ... import _core
from ...common.installed import is_installed_file

_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+(.+))", re.MULTILINE)


def of(package: str) -> list[int]:
    """A digest of each file of a top-level module or package, and of those that it imports. Empty for a library."""
    digests, packages = [], [package]
    for name in packages:
        for path in _files_of(name):
            digests.append(_core.hash_bytes(source := path.read_bytes()))
            for first, listed in _IMPORT.findall(source):
                named = re.findall(r"(?:^|,)\s*(\w+)", (first or listed).decode(errors="replace"))
                packages += [other for other in dict.fromkeys(named) if other not in packages]
    return digests


def _files_of(package: str) -> list[Path]:
    with contextlib.suppress(ImportError, ValueError):
        if (spec := importlib.util.find_spec(package)) is None:
            return []
        places = list(spec.submodule_search_locations or ([spec.origin or ""] if spec.has_location else []))
        own = [Path(place) for place in places if not is_installed_file(place)]
        return [file for place in own for file in (sorted(place.rglob("*.py")) if place.is_dir() else [place])]
    return []
