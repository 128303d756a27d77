"""The states of the random generators at one moment."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...state import generators
from ...transfer import sent_generators

MODULES = ("random", "numpy.random", "torch")


class Draws(NamedTuple):
    of_modules: dict[str, Any]
    of_objects: list[tuple[Any, Any]]

    def put_back(self) -> None:
        generators.put_back(self.of_modules)
        for generator, state in self.of_objects:
            sent_generators.set_state(generator, state)


def read(objects: Iterable[Any] = ()) -> Draws:
    modules = [module for module in MODULES if module in sys.modules]
    if "torch" in modules and sys.modules["torch"].cuda.is_initialized():
        modules.append("torch.cuda")
    return Draws(generators.states_of(modules), [(one, sent_generators.state_of(one)) for one in objects])
