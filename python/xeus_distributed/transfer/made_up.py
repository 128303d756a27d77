"""Modules that the notebook put into `sys.modules` by hand, and that no import would find."""

from __future__ import annotations

import importlib.util
import sys
from types import ModuleType
from typing import Any

_names: set[str] = set()


def note(name: str) -> None:
    _names.add(name)


def reduce(module: ModuleType) -> Any:
    if module.__name__ not in _names:
        return NotImplemented
    if (spec := vars(module).get("__spec__")) is not None and spec.has_location:
        return _make, (module.__name__, spec.origin)
    contents = {name: member for name, member in vars(module).items() if name not in ("__builtins__", "__loader__")}
    return _make, (module.__name__, None), contents


def _make(name: str, file: str | None) -> ModuleType:
    if name not in sys.modules:
        spec: Any = file and importlib.util.spec_from_file_location(name, file)
        sys.modules[name] = importlib.util.module_from_spec(spec) if spec else ModuleType(name)
        if spec:
            spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]
