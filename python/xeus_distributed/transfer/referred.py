"""The values that a save only refers to: `recover` takes them from the notebook."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import Any, NoReturn

from . import fingerprints, paths
from .header import Path, Reference
from .stand_in import StandIn

ENVIRONMENT = "os.environ"
"""The name with which the path to an environment variable starts."""


class Absent(StandIn):
    """Stands for what the notebook lacks. It cannot be compared either, or code would quietly take another branch."""

    __slots__ = ()
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> NoReturn:
        self._refuse()

    def __reduce__(self) -> Any:
        return Absent, (self._reason,)


def find(reference: Reference, notebook: Mapping[str, Any]) -> Any:
    """The notebook's value, or else an `Absent`."""
    label, pieces, fingerprint = reference
    places = {**notebook, ENVIRONMENT: dict(os.environ)}
    with contextlib.suppress(LookupError):
        found = [piece if isinstance(piece, str) else paths.follow(places, piece) for piece in pieces]
        if fingerprint is None and found and all(type(piece) is str for piece in found):
            return "".join(found)
        if found and fingerprint == fingerprint_of(found[0]):
            return found[0]
    return Absent(f"`{label}` was not saved, and the notebook did not have it at %distributed recover")


def fingerprint_of(value: Any) -> bytes:
    found = fingerprints.of(value, with_traces_of_use=False)
    return found.contents + found.weights


def path_in_environment(name: str) -> Path:
    return ENVIRONMENT, (("item", name),)
