"""What a rank takes from the notebook's process: its variables, its directory and its sys.path."""

from __future__ import annotations

import functools
import json
import os
import sys
from pathlib import Path
from typing import Any

from IPython import get_ipython

from .. import _core
from ..common.cell_format import ImportConditions
from ..common.environment_variables import FIXED_AT_LAUNCH
from ..common.installed import PACKAGE_FOLDER, users_files
from ..common.private_names import relied_on
from ..node.manifest import OF_ONE_MACHINE
from ..state import import_conditions

_converted: tuple[dict[bytes, bytes], _core.Environment] = {}, _core.Environment({})
_live_variables: dict[bytes, bytes] | None = None
# Going through os.environ itself converts every entry twice, which is a fifth of an empty cell's time.
with relied_on("Python", "each cell starts a little later"):
    _live_variables = os.environ._data  # type: ignore[attr-defined]


def _variables() -> dict[bytes, bytes]:
    return dict(os.environb) if _live_variables is None else _live_variables


def environment() -> _core.Environment:
    global _converted
    if _converted[0] != _variables():
        now = dict(_variables())
        _converted = now, _core.Environment(now)
    return _converted[1]


def configured_store(session: _core.Session) -> _core.JobStore:
    return _core.JobStore(environment(), session.default_store())


def new_request(options: _core.Options, conditions: list[ImportConditions]) -> _core.Request:
    """A request for ranks that start from the current state of the notebook's process."""
    path = json.dumps([os.fspath(entry) for entry in sys.path])
    # -P keeps the script's folder off sys.path, and -u unbuffers C's streams too.
    command = [sys.executable, "-P", "-u", os.path.join(PACKAGE_FOLDER, "rank", "boot.py"), path, *options.args]
    for_templates = import_conditions.as_variables(conditions)
    variables = _core.Environment({**_variables(), **for_templates}) if for_templates else environment()
    return _core.Request(options, [os.fsencode(word) for word in command], variables)


def carried_variables() -> dict[bytes, bytes]:
    """The variables for other machines: all that the notebook has set since its kernel started."""
    at_start = set(Path("/proc/self/environ").read_bytes().split(b"\0"))
    return {
        name: value
        for name, value in _variables().items()
        if name + b"=" + value not in at_start and not OF_ONE_MACHINE.fullmatch(os.fsdecode(name))
    }


@functools.lru_cache(maxsize=1)
def _own_modules(_how_many_are_loaded: int) -> list[str]:
    return users_files()


def _loads_of_own_modules() -> dict[str, tuple[Any, float | None]]:
    """The spec and the file time of each of the user's modules, by which a reload is noticed.

    A reload makes a new spec. `%autoreload` may patch a module without one, and then notes the file's time.
    """
    times: dict[str, float] = {}
    if "IPython.extensions.autoreload" in sys.modules:
        with relied_on("IPython", "a group's ranks may not follow %autoreload"):
            magics = get_ipython().magics_manager.registry.get("AutoreloadMagics")
            times = magics._reloader.modules_mtimes if magics else {}
    names = _own_modules(len(sys.modules))
    return {name: (getattr(sys.modules.get(name), "__spec__", None), times.get(name)) for name in names}


def _was_reloaded(before: tuple[Any, float | None], now: tuple[Any, float | None]) -> bool:
    return before[0] is not now[0] or before[1] not in (None, now[1])


class Surroundings:
    """The notebook's directory, sys.path, variables and loads of the user's modules, at one moment."""

    def __init__(self) -> None:
        self._directory, self._path, self._variables = os.getcwd(), list(sys.path), dict(_variables())
        self._loads = _loads_of_own_modules()

    def changes(self, now: Surroundings, options: _core.Options) -> dict[str, Any]:
        """What brings a group's ranks from these surroundings to `now`, and to this cell's options."""
        old, new = self._variables, now._variables
        variables = {
            os.fsdecode(name): os.fsdecode(new[name]) if name in new else None
            for name, _ in (old.items() ^ new.items() if old != new else ())
        }
        changes: dict[str, Any] = {
            "environment": {
                name: value for name, value in (variables | options.env).items() if name not in FIXED_AT_LAUNCH
            }
        }
        if now._directory != self._directory:
            changes["directory"] = now._directory
        if now._path != self._path:
            changes["path"] = [os.fspath(entry) for entry in now._path]
        loads = now._loads.items()
        changes["reloaded"] = [name for name, load in loads if _was_reloaded(self._loads.get(name, load), load)]
        if "args" in options.given:
            changes["args"] = options.args
        return changes
