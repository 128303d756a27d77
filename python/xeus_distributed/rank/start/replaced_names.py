"""Finds an import that a template ran too early: it replaces a name that the cell takes from a module before it."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import ModuleType

from .careful_import import Harm, Obstacle


class ReplacedNames:
    """Records which import replaced which attribute of a module that was already loaded."""

    def __init__(self) -> None:
        self._imports: dict[str, str] = {}
        """By "module:name", the import that replaced that name."""

    @contextlib.contextmanager
    def watching(self, entry: str) -> Iterator[None]:
        modules = {
            name: vars(module) for name, module in sys.modules.copy().items() if issubclass(type(module), ModuleType)
        }
        before = {name: members.copy() for name, members in modules.items()}
        yield
        for module, members in modules.items():
            for name, value in before[module].items():
                if members.get(name, value) is not value:
                    self._imports[f"{module}:{name}"] = self._imports[f"{module}:*"] = entry

    def obstacle_to(self, wanted: list[str]) -> Obstacle | None:
        for position, entry in enumerate(wanted):
            if (later := self._imports.get(entry)) in wanted[position + 1 :]:
                name = entry.replace(":", ".")
                return Obstacle(str(later), Harm.USELESS, f"replaces `{name}`, which a cell has taken before it")
        return None
