"""The states of the random generators at one moment."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ...common.import_hooks import when_imported
from ...state import generators
from ...transfer import sent_generators

_MODULES = ("random", "numpy.random", "torch")
_GPUS = "<gpus>"


class Draws(NamedTuple):
    """The states of the libraries' global random generators, and of some generator objects."""

    of_libraries: dict[str, Any]
    of_objects: list[tuple[Any, Any]]

    def are_current(self) -> bool:
        now = read(generator for generator, _ in self.of_objects)
        pickles = {
            pickle.dumps([moment.of_libraries, [state for _, state in moment.of_objects]]) for moment in (self, now)
        }
        return len(pickles) == 1

    def put_back(self) -> None:
        put_back(self.of_libraries)
        for generator, state in self.of_objects:
            sent_generators.set_state(generator, state)


def read(objects: Iterable[Any] = ()) -> Draws:
    libraries = [module for module in _MODULES if module in sys.modules]
    if "torch" in libraries and sys.modules["torch"].cuda.is_initialized():
        libraries.append(_GPUS)
    return Draws(
        {library: state_of(library) for library in libraries},
        [(generator, sent_generators.state_of(generator)) for generator in objects],
    )


def state_of(library: str) -> Any:
    if library == _GPUS:
        return [bytes(generator.get_state().tolist()) for generator in sys.modules["torch"].cuda.default_generators]
    return generators.states_of([library])[library]


def put_back(states: Mapping[str, Any]) -> None:
    generators.put_back({library: state for library, state in states.items() if library != _GPUS})
    if _GPUS in states and (torch := sys.modules["torch"]).cuda.is_available():
        torch.cuda.init()
        for generator, state in zip(torch.cuda.default_generators, states[_GPUS], strict=False):
            generator.set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))


def when_each_starts(act: Callable[[str], None]) -> None:
    """Calls `act` with each library's name before its first draw from now on."""
    for module in _MODULES:
        when_imported(module, lambda _, module=module: act(module))  # type: ignore[misc]
    when_imported("torch", lambda torch: torch.version.cuda and torch.cuda._lazy_call(lambda: act(_GPUS)))
