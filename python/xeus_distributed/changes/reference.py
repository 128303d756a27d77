"""Finds what was changed in modules before the extension was loaded, by comparing them with a new process's."""

from __future__ import annotations

import collections
import contextlib
import importlib
import json
import os
import pickle
import subprocess
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from .. import _core
from ..common.installed import PACKAGE_FOLDER
from ..common.kinds import has_only_attributes
from ..transfer import fingerprints
from ..transfer.references import SCALARS
from . import watching
from .edits import Mark, Path, Step, follow
from .ownership import home_of

Outline = dict[int | str, dict[Any, tuple[Any, int]]]
"""By a module's name or an object's id: for each of its steps, the part's token and its id."""
_digested: dict[int, tuple[type, bool]] = {}
_START = (
    "import json, sys; sys.path.append(sys.argv[1]); from xeus_distributed.changes import reference; "
    "sys.path[:], modules = json.load(sys.stdin); reference.main(modules)"
)


def differences(modules: dict[str, int], watch: _core.ModuleWatch) -> Iterator[tuple[str, Path, dict[Step, Any]]]:
    """For each object that differs: its module, its path, and the steps that differ with the values before.

    `modules` gives each module the length of the longest path to compare.
    """
    command = [sys.executable, "-P", "-c", _START, os.path.dirname(PACKAGE_FOLDER)]
    request = json.dumps([[os.fspath(entry) for entry in sys.path], modules]).encode()
    answer = subprocess.run(command, input=request, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, check=False)
    # An import that ends its process does so in a rank too, which then reports it.
    outline: Outline = pickle.loads(answer.stdout) if answer.returncode == 0 and answer.stdout else {}
    pending: list[tuple[str, Path, Any, int | str]] = [(name, (), sys.modules[name], name) for name in modules]
    seen = set()
    for root, path, owner, twin in pending:
        if twin not in outline or id(owner) in seen:
            continue
        seen.add(id(owner))
        theirs, before = dict(outline[twin]), dict[Step, Any]()
        for key, step, part in _parts(owner, watch):
            token, address = theirs.pop(key, (Mark.ABSENT, 0))
            if token == _token_of(part):
                pending.append((root, (*path, step), part, address))
            elif step.kind != "referent":
                before[step] = token[1] if type(token) is tuple and token[0] == "plain" else _mark_for(token)
        before |= {Step(kind, key[1]): Mark.UNKNOWN for kind, key in theirs if key[0] == "plain" and kind != "referent"}
        if before:
            yield root, *_outside_lists(sys.modules[root], (*path, next(iter(before))), before)


def _outside_lists(module: Any, path: Path, before: dict[Step, Any]) -> tuple[Path, dict[Step, Any]]:
    """A list goes whole if anything in it differs, since two processes may have built it in different orders."""
    for end in range(len(path)):
        if issubclass(type(follow(module, path[:end])), list | collections.deque):
            return path[:end], {Step("contents"): [(0, None)]}
    return path[:-1], before


def _mark_for(token: Any) -> Mark:
    return Mark.ABSENT if token is Mark.ABSENT else Mark.UNKNOWN


def _parts(owner: Any, watch: _core.ModuleWatch) -> Iterator[tuple[Any, Step, Any]]:
    """The parts whose keys another process can recognise, each under a token of its step."""
    for (kind, key), part in watch.parts_of(owner):
        if (token := _token_of(key))[0] != "object" and key != "__code__":
            yield (kind, token), Step(kind, key), part


def _token_of(value: Any) -> tuple[Any, ...]:
    if type(value) in SCALARS or (type(value) is tuple and SCALARS.issuperset(map(type, value))):
        return ("plain", value) if value == value else ("not a number",)
    if issubclass(type(value), type | FunctionType | type(len)):
        return "code", home_of(value), value.__qualname__
    if issubclass(type(value), ModuleType):
        return "module", vars(value).get("__name__")
    digest = fingerprints.of_surface(value) if _is_digested(type(value)) else None
    return "object", home_of(value), type(value).__qualname__, digest


def _is_digested(kind: type) -> bool:
    if id(kind) not in _digested:
        is_container = issubclass(kind, dict | list | set | tuple) or has_only_attributes(kind)
        _digested[id(kind)] = (
            kind,
            not is_container and watching.Rules.treatment_of(kind) is watching.Treatment.BY_DIGEST,
        )
    return _digested[id(kind)][1]


def main(modules: dict[str, int]) -> None:
    """Runs in the new process: imports the modules, and writes their pickled outline to standard output."""
    # What the imports print must not get into the answer.
    answer = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    for name in modules:
        # An import can raise anything here. Such a module is left out of the outline, and so is not compared.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    watch, outline = _core.ModuleWatch(watching.Rules()), Outline()
    pending: list[tuple[int | str, Any, int]] = [
        (name, sys.modules[name], depth) for name, depth in modules.items() if name in sys.modules
    ]
    for key, owner, depth in pending:
        if key not in outline:
            parts = list(_parts(owner, watch))
            outline[key] = {step: (_token_of(part), id(part)) for step, _, part in parts}
            inner = (part for *_, part in parts if depth and not issubclass(type(part), (*SCALARS, ModuleType)))
            pending += ((id(part), part, depth - 1) for part in inner)
    with answer:
        pickle.dump(outline, answer)
    os._exit(0)
