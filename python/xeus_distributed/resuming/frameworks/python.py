"""Tells the course of the user's modules that are imported while it runs, since a turn may change their variables."""

from __future__ import annotations

from importlib.machinery import ModuleSpec
from typing import Any

from ... import _core
from ...common.installed import is_users_module


def adapt(course: Any, patches: Any, machinery: Any) -> None:
    loading: list[str] = []
    loaded: set[str] = set()

    def before(spec: ModuleSpec) -> None:
        if course.is_own_thread():
            loading.append(spec.name)

    def after(spec: ModuleSpec) -> None:
        if not (loading and course.is_own_thread()):
            return
        loaded.update(filter(is_users_module, [loading.pop()]))
        # Until the outermost import has ended, a package lacks some of its names.
        if loaded and not loading:
            course.note_imports(frozenset(loaded))
            loaded.clear()

    if course.keeper is not None:
        patches.replace(machinery, "_load_unlocked", lambda load: _core.bracketed(load, before, after))
