"""What a notebook stores with a job, so that any later notebook can tell how it stands to that job."""

from __future__ import annotations

import dataclasses
import json
import os
import re
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from ... import _core
from ...changes.edits import Edit
from ...common.cell_format import ITEMS, PREDEFINED, is_edit
from ...common.installed import users_files
from ...transfer import fingerprints, stored_code
from ..runs.own_text import OwnText
from ..sending.outgoing import Selection
from ..text.body import Body
from .digest_key import keyed_digest

_LARGEST_SETTING = 10_000
_CHANGE = "the setting "
_OPTION = re.compile(r'(\w+)=("(?:\\.|[^"\\])*"|\S*)', re.DOTALL)


@dataclasses.dataclass(frozen=True)
class JobNotes:
    cell: str
    """A digest of the cell's text and the notebook's folder."""
    python: str
    names: list[str]
    """The names that the job was sent, or that its code assigns."""
    assigned: list[str]
    is_remote: bool = False
    options: dict[str, str] = dataclasses.field(default_factory=dict)
    """A digest of each option."""
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)
    """A digest of each value that the job was sent, without its weights. The keys are words for a message."""
    weights: dict[str, str] = dataclasses.field(default_factory=dict)
    small: list[str] = dataclasses.field(default_factory=list)
    """The names that are cheap enough to compare before each cell with `into=`."""

    @classmethod
    def of_new_job(cls, options: _core.Options, body: Body, selection: Selection, own_text: OwnText) -> JobNotes:
        bodies = [body, *(one.body for one in selection.setups)]
        assigned = {options.item_name}.union(*(one.usage.stored | one.usage.stored_by_functions for one in bodies))
        small = [
            name
            for name, found in selection.scans.items()
            if callable(selection.values[name]) or found.findings.size < _LARGEST_SETTING
            if name.isidentifier() and not found.findings.storages
        ]
        inputs = {
            **{
                "the sweep's items" if name == ITEMS else f"`{name}`": selection.values[name]
                for name in selection.scans
                if not is_edit(name)
            },
            **{
                f"{_CHANGE}`{own_text.masked_keys(edit.place)}`": edit.value
                for edit in map(selection.values.get, filter(is_edit, selection.scans))
                if isinstance(edit, Edit) and edit.is_sure
            },
            **{f"the module {name}": sys.modules[name] for name in set(body.imports).intersection(users_files())},
            "the set-up cells": list(map(_compiled, bodies[1:])),
            # The cell's text is the same, so its code differs only by the variables that it reads.
            "the environment": _compiled(body),
            **_seed(),
        }
        found = {label: fingerprints.of(value, samples_weights=True) for label, value in inputs.items()}
        return cls(
            _identity_of(body),
            stored_code.PYTHON,
            sorted({*PREDEFINED, *filter(str.isidentifier, selection.scans), *assigned}),
            sorted(assigned),
            options.nodes is not None,
            {label: keyed_digest(ascii(value).encode()) for label, value in _options(options).items()},
            {label: keyed_digest(one.contents) for label, one in found.items()},
            {label: keyed_digest(one.weights) for label, one in found.items()},
            small,
        )

    @classmethod
    def of(cls, job: _core.Job) -> JobNotes:
        """Reads a job's notes, in which another release may have stored more fields, or fewer."""
        known = {field.name for field in dataclasses.fields(cls)}
        return cls(**{name: value for name, value in json.loads(job.notes()).items() if name in known})

    def is_of(self, body: Body) -> bool:
        return self.cell == _identity_of(body)

    def differences(self, other: JobNotes) -> tuple[list[str], list[str]]:
        """The inputs and options that differ in the other job, and the inputs whose weights differ."""
        options = [one for one in {**self.options, **other.options} if self.options.get(one) != other.options.get(one)]
        # A new kernel that has run only this cell lacks the job's inputs, which counts as no difference.
        shared = [one for one in self.inputs if one in other.inputs]
        inputs = [one for one in shared if self.inputs[one] != other.inputs[one]]
        inputs += (one for one in other.inputs if one.startswith(_CHANGE) and one not in self.inputs)
        return inputs + options, [one for one in shared if self.weights[one] != other.weights[one]]

    def changed_since(self, values: Mapping[str, Any], names: Iterable[str]) -> list[str]:
        known = (name for name in names if name in self.small and name in values)
        return [
            name for name in known if keyed_digest(fingerprints.of(values[name]).contents) != self.inputs[f"`{name}`"]
        ]


def _identity_of(body: Body) -> str:
    return keyed_digest(ascii([body.text.rstrip(), os.getcwd()]).encode())


def _compiled(body: Body) -> Any:
    with warnings.catch_warnings(action="ignore"):
        return compile(body.tree, "<cell>", "exec", body.flags, dont_inherit=True)


def _options(options: _core.Options) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in _OPTION.findall(options.line):
        found.setdefault(f"{name}=", []).append(value)
    return found | ({"env=": sorted(options.env.items())} if options.env else {})


def _seed() -> dict[str, int]:
    """The seed that torch chooses for itself has 53 bits or more."""
    torch = sys.modules.get("torch")
    return {"torch's seed": seed} if torch is not None and (seed := torch.initial_seed()) < 1 << 32 else {}
