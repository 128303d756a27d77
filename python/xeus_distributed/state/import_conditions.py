"""Runs a module's import under the variables, settings, directory and generator states that it met in the notebook."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import pickle
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import Any

from ..common.cell_format import CONDITIONS_VARIABLE, ImportConditions
from ..common.environment_variables import set_variables
from ..common.import_hooks import around_loads
from . import generators

_by_module: dict[str, ImportConditions] = {}
_hooks: list[_Hooks] = []


def as_variables(conditions: Iterable[ImportConditions]) -> dict[bytes, bytes]:
    """The conditions as environment variables for a template, which imports before any cell can tell it.

    Each module has a variable of its own, since a variable holds at most 128 KiB.
    """
    return {
        f"{CONDITIONS_VARIABLE}{index}".encode(): json.dumps(entry).encode() for index, entry in enumerate(conditions)
    }


def expect(conditions: Iterable[ImportConditions]) -> None:
    _by_module.clear()
    _by_module.update((entry["module"], entry) for entry in conditions)
    if _by_module and not _hooks:
        _hooks.append(hooks := _Hooks())
        around_loads(hooks.before, hooks.after)


class _Hooks(threading.local):
    """Sets a module's conditions before its code runs, and takes them back afterwards, on each thread apart."""

    def __init__(self) -> None:
        self._open: dict[str, contextlib.ExitStack] = {}

    def before(self, spec: ModuleSpec) -> None:
        if (conditions := _by_module.get(spec.name)) is None:
            return
        context = contextlib.ExitStack()
        context.enter_context(_variables_as_then(conditions["variables"]))
        for module, name, value in conditions["settings"]:
            context.enter_context(_setting_as_then(vars(import_module(module)), name, value))
        if conditions["arguments"] is not None:
            context.enter_context(_setting_as_then(vars(sys), "argv", list(conditions["arguments"])))
        if os.path.isdir(conditions["directory"]):
            context.enter_context(contextlib.chdir(conditions["directory"]))
        # Inside an import that draws, the generators are where they were in the notebook already.
        if conditions["generators"] and not any(_by_module[name]["generators"] for name in self._open):
            context.enter_context(generators.at(pickle.loads(base64.b64decode(conditions["generators"]))))
        self._open[spec.name] = context

    def after(self, spec: ModuleSpec) -> None:
        if spec.name in self._open:
            self._open.pop(spec.name).close()


@contextlib.contextmanager
def _setting_as_then(members: dict[str, Any], name: str, value: Any) -> Iterator[None]:
    present, members[name] = members.get(name), value
    try:
        yield
    finally:
        if members.get(name) is value:
            members[name] = present


@contextlib.contextmanager
def _variables_as_then(variables: Mapping[str, tuple[str | None, str | None]]) -> Iterator[None]:
    # A variable that has another value here than in the notebook is the launcher's, or from `env=`.
    chosen = {name: pair for name, pair in variables.items() if os.environ.get(name) == pair[1]}
    set_variables({name: then for name, (then, _) in chosen.items()})
    try:
        yield
    finally:
        set_variables({name: now for name, (_, now) in chosen.items()})
