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
    """What a background job was started with, mostly as digests. It tells whether a rerun is the same job."""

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
        bodies = [body, *(setup.body for setup in selection.setups)]
        assigned = {options.item_name}.union(*(cell.usage.stored | cell.usage.stored_by_functions for cell in bodies))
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
            **_seed_set_by_user(),
        }
        found = {label: fingerprints.of(value, samples_weights=True) for label, value in inputs.items()}
        return cls(
            _identity_of(body),
            stored_code.PYTHON,
            sorted({*PREDEFINED, *filter(str.isidentifier, selection.scans), *assigned}),
            sorted(assigned),
            options.nodes is not None,
            {label: keyed_digest(ascii(value).encode()) for label, value in _options_by_name(options).items()},
            {label: keyed_digest(fingerprint.contents) for label, fingerprint in found.items()},
            {label: keyed_digest(fingerprint.weights) for label, fingerprint in found.items()},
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
        options = [
            option
            for option in {**self.options, **other.options}
            if self.options.get(option) != other.options.get(option)
        ]
        # A new kernel that has run only this cell lacks the job's inputs, which counts as no difference.
        shared = [label for label in self.inputs if label in other.inputs]
        inputs = [label for label in shared if self.inputs[label] != other.inputs[label]]
        inputs += (label for label in other.inputs if label.startswith(_CHANGE) and label not in self.inputs)
        return inputs + options, [label for label in shared if self.weights[label] != other.weights[label]]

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


def _options_by_name(options: _core.Options) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in _OPTION.findall(options.line):
        found.setdefault(f"{name}=", []).append(value)
    return found | ({"env=": sorted(options.env.items())} if options.env else {})


def _seed_set_by_user() -> dict[str, int]:
    """torch's seed, unless torch chose it. A seed that torch chooses for itself has 53 bits or more."""
    torch = sys.modules.get("torch")
    return {"torch's seed": seed} if torch is not None and (seed := torch.initial_seed()) < 1 << 32 else {}
