"""Reads the libraries' state for a cell's ranks."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Mapping
from typing import NamedTuple

from .. import notices
from ..state import Entry, generators, loggers, settings, warning_filters
from ..transfer.pickler import Findings, Pickler


class Packed(NamedTuple):
    module: str
    is_early: bool
    data: str
    version: object
    findings: Findings
    problem: str = ""


class LibraryState:
    def __init__(self) -> None:
        self._packed: dict[str, Packed] | None = None

    def forget(self) -> None:
        """Reading everything takes milliseconds, so it is done again only after other code has run."""
        self._packed = None

    def changes(self, sent: Mapping[str, object], variables: Mapping[str, str]) -> dict[str, Packed]:
        """What differs from the versions that were `sent`. `variables` are the cell's `env=`."""
        if self._packed is None:
            parts = settings, loggers, warning_filters, generators
            stream = io.BytesIO()
            pickler = Pickler(stream)
            self._packed = {name: _pack(entry, pickler, stream) for part in parts for name, entry in part.entries()}
        # A library that is told its verbosity in this way keeps it.
        told = {name.split("_")[0].lower() for name in variables if re.search("VERBOSITY|LOG", name)}
        changed = {
            name: one
            for name, one in self._packed.items()
            if sent.get(name) != one.version and not (name.startswith("the logger") and one.module in told)
        }
        for name, one in changed.items():
            if one.problem:
                notices.say(f"{name} does not reach the ranks ({one.problem}); set it in a cell with setup=NAME")
        return changed


def _pack(entry: Entry, pickler: Pickler, stream: io.BytesIO) -> Packed:
    """Each by itself, since unpickling one may import its library."""
    stream.seek(0)
    stream.truncate()
    pickler.clear_memo()
    pickler.findings = Findings()
    try:
        pickler.dump((entry.apply, entry.arguments))
    except Exception as error:
        problem = "" if entry.is_optional else f"{type(error).__name__}: {error}"
        return Packed(entry.module, False, "", str(error), Findings(), problem)
    data = base64.b64encode(stream.getvalue()).decode()
    return Packed(
        entry.module, entry.is_early, data, data if entry.version is None else entry.version, pickler.findings
    )


def for_description(changes: dict[str, Packed]) -> list[tuple[str, str, bool, str]]:
    return [(name, one.module, one.is_early, one.data) for name, one in changes.items() if one.data]
