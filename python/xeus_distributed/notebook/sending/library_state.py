"""Reads the libraries' state for a cell's ranks."""

from __future__ import annotations

import base64
import io
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...changes.edits import is_same
from ...state import Entry, duckdb, generators, loggers, loguru, mlflow, settings, warning_filters
from ...transfer.pickler import Findings, Pickler
from ...transfer.references import SCALARS


class PackedState(NamedTuple):
    """One entry of a library's state as a pickle in base64. `data` is empty if it could not be pickled."""

    module: str
    is_early: bool
    data: str
    version: object
    findings: Findings
    problem: str = ""


class LibraryState:
    """The seeds, switches, loggers and open runs of the notebook's libraries, pickled and kept between cells."""

    def __init__(self) -> None:
        self._packed: dict[str, PackedState] | None = None
        self._read_last: dict[str, tuple[Entry, PackedState]] = {}
        self._versions_of_generators: dict[str, object] | None = None

    def forget(self) -> None:
        """Drops the last reading. Reading takes milliseconds, so it is redone only after other code has run."""
        self._packed = self._versions_of_generators = None

    def changes(self, sent: Mapping[str, object], variables: Mapping[str, str]) -> dict[str, PackedState]:
        """What differs from the versions that were `sent`. `variables` are the cell's `env=`."""
        if self._packed is None:
            self._packed = self._read_adapters()
        if self._versions_of_generators is None:
            self._versions_of_generators = {name: entry.version for name, entry in generators.entries()}
        are_current = self._versions_of_generators.items() <= sent.items()
        # A library that is told its verbosity through `env=` keeps it.
        told = {name.split("_")[0].lower() for name in variables if re.search("VERBOSITY|LOG", name)}
        return {
            name: packed
            for name, packed in (self._packed | ({} if are_current else _pack_all(generators.entries(sent)))).items()
            if sent.get(name) != packed.version and not (name.startswith("the logger") and packed.module in told)
        }

    def _read_adapters(self) -> dict[str, PackedState]:
        """Packs every adapter's entries. Most are a few unchanged numbers, and keep their earlier pickle."""
        parts, earlier = (settings, loggers, warning_filters, loguru, mlflow, duckdb), self._read_last
        entries = dict(named for part in parts for named in part.entries())
        kept = {
            name: earlier[name][1]
            for name, entry in entries.items()
            if name in earlier
            and SCALARS.issuperset(map(type, entry.arguments))
            and is_same(earlier[name][0].arguments, entry.arguments)
        }
        packed = kept | _pack_all(named for named in entries.items() if named[0] not in kept)
        self._read_last = {name: (entry, packed[name]) for name, entry in entries.items()}
        return {name: packed[name] for name in entries}

    def move_on(self, states: Mapping[str, Any]) -> dict[str, object]:
        """Takes the states of rank 0's global generators, and returns the versions that they then have."""
        generators.move_on(states)
        self._versions_of_generators = {name: entry.version for name, entry in generators.entries()}
        return self._versions_of_generators


def _pack_all(entries: Iterable[tuple[str, Entry]]) -> dict[str, PackedState]:
    pickler = Pickler(stream := io.BytesIO())
    return {name: _pack(entry, pickler, stream) for name, entry in entries}


def _pack(entry: Entry, pickler: Pickler, stream: io.BytesIO) -> PackedState:
    """Pickles one entry by itself, since unpickling an entry may import its library."""
    stream.seek(0)
    stream.truncate()
    pickler.clear_memo()
    pickler.findings = Findings()
    try:
        pickler.dump((entry.apply, entry.arguments))
    except Exception as error:
        # The error is kept as `problem`, and is raised only for a cell that uses this library.
        problem = "" if entry.is_optional else f"{type(error).__name__}: {error}"
        return PackedState(entry.module, False, "", str(error), Findings(), problem)
    data = base64.b64encode(stream.getvalue()).decode()
    return PackedState(
        entry.module, entry.is_early, data, data if entry.version is None else entry.version, pickler.findings
    )


def for_description(changes: dict[str, PackedState]) -> list[tuple[str, str, bool, str]]:
    return [(name, packed.module, packed.is_early, packed.data) for name, packed in changes.items() if packed.data]
