"""What a rank takes from the notebook's process: its variables, its directory and its sys.path."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import _core
from ..private_names import relied_on

# A group's devices and its place in the world were fixed by its first cell.
_FIXED = {"CUDA_VISIBLE_DEVICES", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}

_converted: tuple[dict[bytes, bytes], _core.Environment] = {}, _core.Environment({})


def _variables() -> dict[bytes, bytes]:
    # Going through os.environ itself converts every entry twice, which is a fifth of an empty cell's time.
    with relied_on("Python", "each cell starts a little later"):
        return os.environ._data  # type: ignore[attr-defined]
    return dict(os.environb)


def environment() -> _core.Environment:
    global _converted
    if _converted[0] != _variables():
        now = dict(_variables())
        _converted = now, _core.Environment(now)
    return _converted[1]


class Surroundings:
    """As they were when this was made."""

    def __init__(self) -> None:
        self._directory, self._path, self._variables = os.getcwd(), list(sys.path), dict(_variables())

    def changes(self, options: _core.Options) -> dict[str, Any]:
        """What brings a group's ranks from then to now, and to this cell's options."""
        old, new = self._variables, _variables()
        variables = {
            os.fsdecode(name): os.fsdecode(new[name]) if name in new else None
            for name, _ in (old.items() ^ new.items() if old != new else ())
        }
        changes: dict[str, Any] = {
            "environment": {name: value for name, value in (variables | options.env).items() if name not in _FIXED}
        }
        if (directory := os.getcwd()) != self._directory:
            changes["directory"] = directory
        if sys.path != self._path:
            changes["path"] = [os.fspath(entry) for entry in sys.path]
        if "args" in options.given:
            changes["args"] = options.args
        return changes
