"""What a notebook stores with a job, so that any later notebook can tell how it stands to that job."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import inspect
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from ... import _core
from ...cell_format import PREDEFINED
from ...transfer import sources, stored_code
from ..body import Body
from ..outgoing import Selection

_LARGEST_SETTING = 10_000


@dataclasses.dataclass(frozen=True)
class JobNotes:
    cell: str
    """The same for the same text, options and folder."""
    python: str
    names: list[str]
    """Those that the job was sent, or that its code assigns."""
    assigned: list[str]
    settings: dict[str, str]
    """A digest of each small value and each definition that the job was sent."""
    is_remote: bool = False

    @classmethod
    def of_new_job(cls, options: _core.Options, body: Body, selection: Selection) -> JobNotes:
        usages = [body.usage, *(one.body.usage for one in selection.setups)]
        assigned = {options.item_name}.union(*(usage.stored | usage.stored_by_functions for usage in usages))
        small = [
            name
            for name, found in selection.scans.items()
            if callable(selection.values[name]) or found.findings.size < _LARGEST_SETTING
            if not found.findings.storages
        ]
        return cls(
            identity_of(options, body),
            stored_code.PYTHON,
            sorted({*PREDEFINED, *selection.scans, *assigned}),
            sorted(assigned),
            {name: digest for name in small if (digest := _digest_of(selection.values[name]))},
            options.nodes is not None,
        )

    @classmethod
    def of(cls, job: _core.Job) -> JobNotes:
        return cls(**json.loads(job.notes()))

    def as_text(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def changed_since(self, values: Mapping[str, Any], names: Iterable[str]) -> list[str]:
        known = (name for name in names if name in self.settings and name in values)
        return [name for name in known if _digest_of(values[name]) != self.settings[name]]


def identity_of(options: _core.Options, body: Body) -> str:
    return _digest(repr([options.line, body.text.rstrip(), os.getcwd()]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]


def _digest_of(value: Any) -> str | None:
    """It has to be the same in a new kernel, so a value whose text has its address gets none."""
    with contextlib.suppress(Exception):
        text = sources.definition_of(value) if inspect.isfunction(value) or isinstance(value, type) else repr(value)
        return None if text is None or " at 0x" in text else _digest(text)
    return None
