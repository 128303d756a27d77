"""`setup=NAME`: cells that run in the notebook once, and in every later rank."""

from __future__ import annotations

import inspect
import itertools
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError

from ...changes.tracker import Tracker
from ...transfer import rebuild, references, sources
from ..text.body import Body

_serials = itertools.count(1)


@dataclass
class Setup:
    """A set-up cell that has run in the notebook, and that ranks repeat before their own cell."""

    name: str
    body: Body
    made: dict[str, references.Reference]
    """The names that the set-up assigned, each with the value that it gave them."""
    serial: int

    def still_made(self, namespace: dict[str, Any]) -> dict[str, Any]:
        """The names that still have the value that the set-up gave them."""
        return {
            name: value for name, reference in self.made.items() if namespace.get(name, self) is (value := reference())
        }

    def for_description(self, namespace: dict[str, Any], reads: set[str]) -> dict[str, Any]:
        classes = {name: value for name, value in self.still_made(namespace).items() if _is_own_class(value)}
        return {
            "source": self.body.source,
            "flags": self.body.flags,
            "reads": sorted(reads),
            "classes": {name: _token_of(cls) for name, cls in classes.items()},
        }


class Setups:
    """Runs the notebook's set-up cells, and keeps them by name."""

    def __init__(self, namespace: dict[str, Any], tracker: Tracker) -> None:
        self._namespace, self._tracker = namespace, tracker
        self.by_name: dict[str, Setup] = {}

    def run(self, name: str, body: Body) -> None:
        """Runs a set-up, and keeps it unless it fails. A body without code removes the set-up of that name."""
        if not body.tree.body:
            print(f"Removed the set-up '{name}'." if self.by_name.pop(name, None) else f"There is no set-up '{name}'.")
            return
        sources.remember(body.source)
        code = compile(body.tree, body.source.filename, "exec", body.flags, dont_inherit=True)
        if code.co_flags & inspect.CO_COROUTINE:
            raise UsageError("a set-up cannot have top-level await")
        before = dict(self._namespace)
        with self._tracker.repeated_in_ranks(body.source.filename, body.tree):
            exec(code, self._namespace)
        made = {
            variable: references.to(value)
            for variable, value in self._namespace.items()
            if before.get(variable, self) is not value or variable in body.usage.assigned
        }
        self.by_name[name] = Setup(name, body, made, next(_serials))

    def describe(self) -> str:
        return "".join(f"Set-up '{name}', from {setup.body.label}\n" for name, setup in self.by_name.items())


def _is_own_class(value: Any) -> bool:
    return isinstance(value, type) and value.__module__ == "__main__"


def _token_of(cls: type) -> str:
    """The token that the ranks' own class of that name takes, so that instances go back and forth as the same class."""
    rebuild.stand_for(cls, token := rebuild.token_of(cls))
    return token
