"""Gives each fork random streams of its own, wherever a cold rank would have had them from the system's entropy."""

from __future__ import annotations

import contextlib
import random
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from ...common.import_hooks import when_imported

# NumPy takes 128 bits of entropy for a generator without a seed, and nobody types a seed that long.
_LEAST_ENTROPY = 1 << 96
_seed_of_torch: list[int] = []
_unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
_unseeded_of_numpy: list[Any] = []


def install() -> None:
    when_imported("torch", lambda torch: _seed_of_torch.append(torch.initial_seed()))


@contextlib.contextmanager
def watched() -> Iterator[list[str]]:
    """Gives a list, which afterwards has the modules whose global generator has been seeded."""
    module: Any = random
    of_instances, of_module = module.Random.seed, module.seed
    seeded: list[str] = []

    def seed_instance(generator: random.Random, a: Any = None, *more: Any, **options: Any) -> None:
        of_instances(generator, a, *more, **options)
        with contextlib.suppress(TypeError):
            if a is None:
                _unseeded.add(generator)
            else:
                _unseeded.discard(generator)

    def seed(a: Any = None, *more: Any, **options: Any) -> None:
        of_module(a, *more, **options)
        if a is not None:
            seeded.append("random")

    module.Random.seed, module.seed = seed_instance, seed
    try:
        yield seeded
    finally:
        module.Random.seed, module.seed = of_instances, of_module
    if "numpy.random" in sys.modules and sys.modules["numpy.random"].get_bit_generator().seed_seq is None:
        seeded.append("numpy.random")
    if _seed_of_torch and sys.modules["torch"].initial_seed() != _seed_of_torch[0]:
        seeded.append("torch")


def note_generators_among(objects: list[Any]) -> None:
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, numpy_random.BitGenerator)}
        for generator in (candidate for candidate in objects if type(candidate) in kinds):
            if isinstance(entropy := getattr(generator.seed_seq, "entropy", 0), int) and entropy > _LEAST_ENTROPY:
                _unseeded_of_numpy.append(generator)


def renew() -> None:
    """In a fork. Python renews the global generator of `random` by itself."""
    for generator in list(_unseeded):
        generator.seed()
    for generator in _unseeded_of_numpy:
        generator.state = type(generator)().state
    if _seed_of_torch:
        _seed_of_torch[0] = sys.modules["torch"].default_generator.seed()
