"""The random generators that a map's function draws from.

A result that is taken over draws nothing, so the same numbers would come again for other items.
"""

from __future__ import annotations

import _random
import hashlib
import pickle
import random
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ..common import unseeded
from ..common.kinds import instance_of
from ..transfer.sent_generators import set_state, state_of

_SEED_BYTES = 8
"""A state of torch's generator on the CPU starts with the seed that `initial_seed` returns."""


class Draws:
    """Watches one process's generators, by names that are the same in every rank and run."""

    def __init__(self, of_inputs: Mapping[str, Any]) -> None:
        self._generators = {**_global_generators(), **of_inputs}
        self._unmoved = {name: _pickled(generator) for name, generator in self._generators.items()}
        self.moved: tuple[str, ...] = ()

    def look(self) -> None:
        for name in [name for name, state in self._unmoved.items() if _pickled(self._generators[name]) != state]:
            del self._unmoved[name]
            self.moved += (name,)

    def branch(self, names: Iterable[str], salt: str) -> None:
        """Gives these generators other streams. Those that were equal, as on two ranks, stay equal."""
        for generator in {id(named): named for named in map(self._generators.get, names) if named is not None}.values():
            _branch(generator, hashlib.shake_256(salt.encode() + _pickled(generator)))


def _global_generators() -> dict[str, Any]:
    generators = {"random": random.random.__self__}  # type: ignore[attr-defined]
    if "numpy.random" in sys.modules:
        generators["numpy"] = sys.modules["numpy.random"].random.__self__
    if (torch := sys.modules.get("torch")) is not None:
        generators["torch"] = torch.default_generator
        if torch.cuda.is_initialized():
            generators["torch.cuda"] = torch.cuda.default_generators[torch.cuda.current_device()]
    return generators


def _pickled(generator: Any) -> bytes:
    """Empty for a generator without a state, as `SystemRandom` is, and for one on a GPU that has had a fault."""
    try:
        return pickle.dumps(state_of(generator))
    except RuntimeError:
        return b""


def _branch(generator: Any, source: Any) -> None:
    """Seeds the generator from the hash `source`.

    What was unseeded must not look seeded afterwards, or the next cell's ranks would share its stream.
    """
    seed = int.from_bytes(source.digest(8))
    if isinstance(generator, random.Random):
        as_long_as_the_systems = int.from_bytes(source.digest(624 * 4))
        _random.Random.seed(generator, seed if unseeded.has_seed(generator) else as_long_as_the_systems)
    elif instance_of(generator, "torch", "Generator"):
        before = state_of(generator)
        generator.manual_seed(seed)
        if generator.device.type == "cpu":
            set_state(generator, before[:_SEED_BYTES] + state_of(generator)[_SEED_BYTES:])
    elif unseeded.is_unseeded(generator):
        return
    elif instance_of(generator, "numpy.random", "RandomState"):
        generator.set_state(type(generator._bit_generator)(seed).state)
    elif instance_of(generator, "numpy.random", "BitGenerator"):
        generator.state = type(generator)(seed).state
    else:
        set_state(generator, {**generator.state, "entropy": seed})
