"""The states of the random generators at one moment."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from ... import _core
from ...common import unseeded
from ...common.import_hooks import when_imported
from ...state import generators
from ...transfer import sent_generators
from .slots import Path
from .walk import Finder, Scope

_MODULES = ("random", "numpy.random", "torch")
_GPUS, _ENTROPY = "<gpus>", "<entropy>"
ENTROPY = random.Random()
"""Stands in for the system's entropy, and counts as one of the global generators."""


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


def libraries() -> list[str]:
    """The names of the global generators that are in use."""
    names = [_ENTROPY, *filter(sys.modules.__contains__, _MODULES)]
    return [*names, _GPUS] if "torch" in names and sys.modules["torch"].cuda.is_initialized() else names


def read(objects: Iterable[Any] = ()) -> Draws:
    return Draws({name: state_of(name) for name in libraries()}, [(one, state_of(one)) for one in objects])


def state_of(source: Any) -> Any:
    """A source is a generator object, or the name of a global one."""
    if not isinstance(source, str):
        return sent_generators.state_of(source)
    if source == _ENTROPY:
        return ENTROPY.getstate()
    if source == _GPUS:
        return [bytes(generator.get_state().tolist()) for generator in sys.modules["torch"].cuda.default_generators]
    return generators.states_of([source])[source]


def set_state(source: Any, state: Any) -> None:
    put_back({source: state}) if isinstance(source, str) else sent_generators.set_state(source, state)


def mark_of(source: Any) -> Any:
    """Changes with the source's state, and is far quicker to read: Python and NumPy keep that inside the object."""
    if isinstance(source, str):
        if source == "numpy.random":
            source = sys.modules[source].mtrand._rand
        elif source in (_ENTROPY, "random"):
            source = ENTROPY if source == _ENTROPY else random._inst
        else:
            return state_of(source)
    if type(source) is random.Random:
        return _bytes_in(source), source.gauss_next  # type: ignore[attr-defined]
    if type(source).__module__.startswith("numpy.random"):
        return _bytes_in(source), _bytes_in(getattr(source, "_bit_generator", source))
    return pickle.dumps(state_of(source))


def _bytes_in(value: Any) -> bytes:
    return _core.read_memory(id(value) + object.__basicsize__, type(value).__basicsize__ - object.__basicsize__)


def put_back(states: Mapping[str, Any]) -> None:
    generators.put_back({library: state for library, state in states.items() if library in _MODULES})
    if _ENTROPY in states:
        ENTROPY.setstate(states[_ENTROPY])
    if _GPUS in states and (torch := sys.modules["torch"]).cuda.is_available():
        torch.cuda.init()
        for generator, state in zip(torch.cuda.default_generators, states[_GPUS], strict=False):
            generator.set_state(torch.tensor(list(state), dtype=torch.uint8, device="cpu"))


def give_first_streams(scope: Scope, states: Iterable[tuple[Path, bytes]]) -> None:
    """For generators without a seed. A loop that lets only a loader's workers draw from one does not change it."""
    finder = Finder(scope)
    for path, state in states:
        with contextlib.suppress(LookupError):
            generator, first = finder.follow(path), pickle.loads(state)
            if unseeded.is_unseeded(generator):
                sent_generators.set_state(generator, first)


def when_each_starts(act: Callable[[str], None]) -> None:
    """Calls `act` with each library's name before its first draw from now on."""
    # A rank may be a fork, and so have the stream of its siblings.
    ENTROPY.seed()
    act(_ENTROPY)
    for module in _MODULES:
        when_imported(module, lambda _, module=module: act(module))  # type: ignore[misc]
    when_imported("torch", lambda torch: torch.version.cuda and torch.cuda._lazy_call(lambda: act(_GPUS)))
