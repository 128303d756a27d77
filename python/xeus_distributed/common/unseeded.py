"""Tells whether a random generator's stream comes from the system's entropy, and so differs between processes.

Where that cannot be known, the generator counts as seeded.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import hashlib
import random
import sys
import weakref
from typing import Any

from .. import _core
from .import_hooks import when_imported
from .kinds import instance_of

_MOST_BLOCKS = 1 << 17
"""How far back a twister's seed is looked for: 40 million calls of `random()`."""
_MOST_REPLAYED = 1 << 26
_ENTROPY_BITS = 128
_MARK = int.from_bytes(b"own stream")
"""The high bits of each entropy that we give, by which a pulled or recovered generator is known as unseeded."""

_is_unseeded: weakref.WeakKeyDictionary[random.Random, bool] = weakref.WeakKeyDictionary()
_seeds: weakref.WeakKeyDictionary[random.Random, Any] = weakref.WeakKeyDictionary()
_entropies: set[int] = set()
"""The entropies that NumPy has taken from the system. They are noted, since a seed from a digest looks the same."""
_off_their_streams: set[tuple[int, int]] = set()
"""The id and entropy of each bit generator that a replay has missed, since a miss takes long."""


def watch(earlier_cells: list[str]) -> None:
    seed, setstate = random.Random.seed, random.Random.setstate

    @functools.wraps(seed)
    def noting_seed(self: random.Random, a: Any = None, *more: Any, **options: Any) -> None:
        seed(self, a, *more, **options)
        # A subclass may have no hash.
        with contextlib.suppress(TypeError):
            _is_unseeded[self], _seeds[self] = a is None, a

    @functools.wraps(setstate)
    def noting_state(self: random.Random, state: Any) -> None:
        setstate(self, state)
        with contextlib.suppress(TypeError):
            _is_unseeded.pop(self, None)
            _seeds.pop(self, None)

    random.Random.seed, random.Random.setstate = noting_seed, noting_state  # type: ignore[method-assign]
    if "numpy.random" in sys.modules:
        _note_earlier_entropies(sys.modules["numpy.random"].SeedSequence, earlier_cells)
    when_imported("numpy.random", _watch_numpy)


def _watch_numpy(numpy_random: Any) -> None:
    module = numpy_random.bit_generator
    if (from_system := getattr(module, "randbits", None)) is not None:

        def randbits(count: int) -> int:
            _entropies.add(entropy := from_system(count))
            return entropy

        module.randbits = randbits


def _note_earlier_entropies(sequence_class: Any, earlier_cells: list[str]) -> None:
    """Guesses which of the seed sequences from before the extension have their entropy from the system.

    An entropy that is as long as the system's counts as such, unless an earlier cell spells out its digits.
    """
    cells = "\n".join(earlier_cells).replace("_", "").lower()
    for entropy in (value.entropy for value in gc.get_objects() if type(value) is sequence_class):
        is_as_long = type(entropy) is int and _ENTROPY_BITS - 32 < entropy.bit_length() <= _ENTROPY_BITS
        if is_as_long and f"{entropy}" not in cells and f"{entropy:x}" not in cells:
            _entropies.add(entropy)


def is_unseeded(generator: Any) -> bool:
    """Takes a `random.Random`, or NumPy's `RandomState`, bit generator or `SeedSequence`. Any other is seeded."""
    if isinstance(generator, random.Random):
        return _is_unseeded_twister(generator)
    if instance_of(generator, "numpy.random", "RandomState"):
        return is_unseeded(generator._bit_generator)
    if instance_of(generator, "numpy.random", "BitGenerator"):
        return is_unseeded(generator.seed_seq) and _is_on_its_stream(generator)
    if instance_of(generator, "numpy.random", "SeedSequence") and type(entropy := generator.entropy) is int:
        return entropy in _entropies or entropy >> _ENTROPY_BITS == _MARK
    return False


def _is_unseeded_twister(generator: random.Random) -> bool:
    kind = type(generator)
    if kind.getstate is not random.Random.getstate or kind.__hash__ is not object.__hash__:
        return False
    if generator not in _is_unseeded:
        _is_unseeded[generator] = not has_seed(generator)
    return _is_unseeded[generator]


def seed_given_to(generator: random.Random) -> Any:
    """None if that is not known."""
    return _seeds.get(generator) if type(generator).__hash__ is object.__hash__ else None


def has_seed(generator: random.Random, most_blocks: int = _MOST_BLOCKS) -> bool:
    """Whether the twister's own state leads back to a seed."""
    return _core.twister_comes_from_a_seed(random.Random.getstate(generator)[1][:-1], most_blocks)


def _is_on_its_stream(bits: Any) -> bool:
    """Whether the bit generator's state follows from its own seed sequence.

    A bit generator keeps that sequence when it is given another's state, as by `jumped` or `set_state`.
    """
    key = id(bits), bits.seed_seq.entropy
    if key in _off_their_streams:
        return False
    replayed, state = type(bits)(bits.seed_seq), bits.state["state"]
    # PCG's increment comes from the seed and never changes, which spares the replay.
    if isinstance(state, dict) and "inc" in state:
        return bool(state["inc"] == replayed.state["state"]["inc"])
    first, second = copy.deepcopy(bits).random_raw(2)
    count, total, last = 1024, 0, None
    while total < _MOST_REPLAYED:
        drawn = replayed.random_raw(count)
        if (last == first and drawn[0] == second) or (drawn[1:][drawn[:-1] == first] == second).any():
            return True
        count, total, last = min(2 * count, 1 << 18), total + count, drawn[-1]
    _off_their_streams.add(key)
    return False


def marked(entropy: int) -> int:
    """For an entropy that we give in the system's place."""
    return _MARK << _ENTROPY_BITS | entropy


def renew(generator: Any, salt: bytes) -> None:
    """Gives an unseeded generator another stream. Under one salt, generators that were equal stay equal.

    A bit generator starts again from its seed sequence, which has to be renewed first.
    """
    if isinstance(generator, random.Random):
        # The key is as long as the system's, so that it is not taken for a seed.
        random.Random.seed(generator, _derived(salt, generator.getstate(), 624 * 4))
    elif instance_of(generator, "numpy.random", "RandomState"):
        generator.set_state(_first_state(generator._bit_generator))
    elif instance_of(generator, "numpy.random", "BitGenerator"):
        generator.state = _first_state(generator)
    else:
        entropy = marked(_derived(salt, generator.entropy, _ENTROPY_BITS // 8))
        generator.__init__(**{**generator.state, "entropy": entropy})


def _derived(salt: bytes, source: object, size: int) -> int:
    return int.from_bytes(hashlib.shake_256(salt + repr(source).encode()).digest(size))


def _first_state(bits: Any) -> Any:
    return type(bits)(bits.seed_seq).state
