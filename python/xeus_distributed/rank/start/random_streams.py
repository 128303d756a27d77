"""Gives each fork random streams of its own, wherever a cold rank would have had them from the system's entropy."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ...common.import_hooks import when_imported

_STATE_OF: dict[str, Callable[[Any], object]] = {
    "random": lambda module: module.getstate(),
    "numpy.random": lambda module: pickle.dumps(module.get_state(legacy=False)),
    "torch": lambda module: module.get_rng_state().tolist(),
}
# NumPy takes 128 bits of entropy for a generator without a seed, and nobody types a seed that long.
_LEAST_ENTROPY = 1 << 96
_states_before: dict[str, object] = {}
_unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
_unseeded_of_numpy: list[Any] = []


def install() -> None:
    for name in _STATE_OF:
        when_imported(name, _note_state)


def _note_state(module: Any) -> None:
    _states_before[module.__name__] = _STATE_OF[module.__name__](module)


@contextlib.contextmanager
def watched() -> Iterator[list[str]]:
    """Gives a list, which afterwards has the modules whose global generator the block has seeded or drawn from."""
    kind: Any = random.Random
    original = kind.seed

    def seed(generator: random.Random, a: Any = None, *more: Any, **options: Any) -> None:
        original(generator, a, *more, **options)
        with contextlib.suppress(TypeError):
            (_unseeded.add if a is None else _unseeded.discard)(generator)

    for name in list(_states_before):
        _note_state(sys.modules[name])
    moved: list[str] = []
    kind.seed = seed
    try:
        yield moved
    finally:
        kind.seed = original
    moved += (name for name, state in _states_before.items() if _STATE_OF[name](sys.modules[name]) != state)


def note_generators_among(objects: list[Any]) -> None:
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, numpy_random.BitGenerator)}
        for generator in (one for one in objects if type(one) in kinds):
            if isinstance(entropy := getattr(generator.seed_seq, "entropy", 0), int) and entropy > _LEAST_ENTROPY:
                _unseeded_of_numpy.append(generator)


def renew() -> None:
    """In a fork. Python renews the global generator of `random` by itself."""
    for generator in list(_unseeded):
        generator.seed()
    for generator in _unseeded_of_numpy:
        generator.state = type(generator)().state
    if "torch" in _states_before:
        sys.modules["torch"].default_generator.seed()
