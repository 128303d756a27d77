"""Runs a function once a module has been imported, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .. import _core
from .private_names import relied_on

Hook = Callable[[Any], None]
_waiting: dict[str, list[Hook]] = {}
_contexts: dict[str, Callable[[], AbstractContextManager[None]]] = {}


def when_imported(name: str, hook: Hook) -> None:
    """The hook gets the module before whoever imports it does."""
    if name in sys.modules:
        hook(sys.modules[name])
        return
    _waiting.setdefault(name, []).append(hook)
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def while_importing(name: str, context: Callable[[], AbstractContextManager[None]]) -> None:
    """Makes the module's own code run inside the context, when the module is imported."""
    if name not in sys.modules:
        _contexts[name] = context
        when_imported(name, lambda module: None)


@relied_on("Python", "what the notebook changes in modules does not reach the ranks")
def around_loads(before: Callable[[ModuleSpec], None], after: Callable[[ModuleSpec], None]) -> None:
    """Calls `before` and `after` around each import that runs a module's code and each reload, even a failed one."""
    machinery: Any = sys.modules["importlib._bootstrap"]
    machinery._load_unlocked = _core.bracketed(machinery._load_unlocked, before, after)
    machinery._exec = _core.bracketed(machinery._exec, before, after)


def bind_in_package(name: str) -> None:
    """Python gives a package its new submodule only after `after` has returned, which may import code that needs it."""
    package, _, last = name.rpartition(".")
    if name in sys.modules and type(sys.modules.get(package)) is ModuleType:
        vars(sys.modules[package]).setdefault(last, sys.modules[name])


class _Loader:
    """Wraps a module's real loader, to run the module inside its context and call its hooks afterwards."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with _contexts.pop(module.__spec__.name, nullcontext)():
            self._loader.exec_module(module)
        for hook in _waiting.pop(module.__spec__.name, []):
            hook(module)


class _Finder:
    """Lets the other finders find a module that hooks are waiting for, and wraps its loader in a `_Loader`."""

    def __init__(self) -> None:
        # The names being looked for. Other libraries' finders ask all the rest, and so would ask this finder again.
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            for finder in sys.meta_path:
                spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    spec.loader = spec.loader and _Loader(spec.loader)
                    return spec
            return None
        finally:
            self._finding.discard(name)


_FINDER = _Finder()
