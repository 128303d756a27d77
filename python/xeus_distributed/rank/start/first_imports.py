"""Keeps the garbage collector away from the packages that a cold rank imports before any of the user's code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ...common.import_hooks import while_importing
from ...transfer.garbage import collection_paused
from .. import ending

_has_users_objects = False


def expect(packages: list[str]) -> None:
    for package in packages:
        while_importing(package, _without_collections)


def note_users_objects() -> None:
    """Ends the freezing: the user's objects must stay in the collector's sight, or their destructors may never run."""
    global _has_users_objects
    _has_users_objects = True


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    with collection_paused():
        yield
        if not _has_users_objects:
            ending.freeze()
