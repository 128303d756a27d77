"""The random generators inside the values that go to ranks, found as they are pickled.

A seeded one moves on in the notebook to where rank 0 left its copy. An unseeded one gets a stream for each rank.
"""

from __future__ import annotations

import functools
import os
import pickle
import random
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from .. import _core
from ..common import place, unseeded
from ..common.kinds import instance_of
from . import references

_KINDS = (
    ("random", "Random"),
    ("numpy.random", "BitGenerator"),
    ("numpy.random", "RandomState"),
    ("numpy.random", "SeedSequence"),
    ("torch", "Generator"),
)
_BLOCKS_SINCE_RENEWAL = 4096


class SentGenerators:
    """In the notebook: the generators that a job's ranks have copies of, by the key under which rank 0 reports each."""

    def __init__(self, for_sweep: bool = False) -> None:
        self.for_sweep = for_sweep
        self._by_key: dict[Hashable, references.Reference] = {}

    def add(self, generator: Any) -> bytes:
        self._by_key[key := os.urandom(8)] = references.to(generator)
        return key

    def add_pulled(self, objects: Iterable[tuple[references.Reference, Hashable]]) -> None:
        """Takes the objects of a value that a group's ranks have given, and still have."""
        self._by_key.update((key, reference) for reference, key in objects if is_generator(reference()))

    def find(self, states: Mapping[Hashable, Any]) -> list[tuple[Any, Any]]:
        """Each generator that the notebook still has, with its state."""
        self._by_key = {key: reference for key, reference in self._by_key.items() if reference() is not None}
        return [(self._by_key[key](), state) for key, state in states.items() if key in self._by_key]


def reduce(generator: Any, pickler: Any, reduced: Any = NotImplemented) -> Any:
    """`reduced` is the way to pickle the generator, where that is not its own."""
    pickler.findings.generators.append(generator)
    if pickler.generators is None:
        return reduced
    make, arguments, *rest = generator.__reduce_ex__(5) if reduced is NotImplemented else reduced
    state = rest[0] if rest else None
    # A subclass with a pickling of its own may leave no way to hook in.
    if any(rest[1:]) or (state is not None and not hasattr(generator, "__setstate__")):
        return reduced
    salt = pickler.memo_of_reducers.setdefault("salt", os.urandom(8)) if unseeded.is_unseeded(generator) else None
    return make, arguments, (state, pickler.generators.add(generator), salt), None, None, _arrive


class _Followed(NamedTuple):
    """In rank 0: a copy of one of the notebook's generators."""

    key: Hashable
    reference: references.Reference
    state: bytes | None
    """The pickled state that the notebook has too. None for a renewed generator, whose stream is this rank's own."""


_followed: dict[int, _Followed] = {}
_arrived_now: list[Any] = []
"""Keeps the generators until the cell ends, since the cell may drop one that it has drawn from."""
_pulled_now: list[tuple[Hashable, Any]] = []


def _arrive(generator: Any, contents: tuple[Any, bytes, bytes | None]) -> None:
    state, key, salt = contents
    if state is not None:
        generator.__setstate__(state)
    if salt is not None:
        unseeded.renew(generator, salt + _salt_of_process(os.getpid()))
    if place.rank == 0:
        _arrived_now.append(generator)
        _follow(key, generator, salt is not None)


@functools.cache
def _salt_of_process(_pid: int) -> bytes:
    return os.urandom(16)


def _follow(key: Hashable, generator: Any, is_renewed: bool) -> None:
    state = None if is_renewed else pickle.dumps(state_of(generator))
    _followed[id(generator)] = _Followed(key, references.to(generator), state)


def take_over(own: Any, arrived: Any) -> bool:
    """In a rank: lets a module's own generator stand for the copy that has arrived. False for any other value."""
    if instance_of(own, "numpy.random", "Generator"):
        own, arrived = own.bit_generator, arrived.bit_generator
    if not is_generator(own) or type(own) is not type(arrived):
        return False
    set_state(own, state_of(arrived))
    if (followed := _followed.pop(id(arrived), None)) is not None:
        _follow(followed.key, own, is_renewed=followed.state is None)
    return True


def follow_pulled(objects: Iterable[tuple[references.Reference, Hashable]]) -> None:
    """In a group's rank: the counterpart of `SentGenerators.add_pulled`."""
    if place.rank == 0:
        _pulled_now.extend((key, reference()) for reference, key in objects if is_generator(reference()))


def moved() -> dict[Hashable, Any]:
    """In rank 0, as a cell ends: by key, the state of each generator that has moved since the last cell ended."""
    states = {}
    for address, (key, reference, known_state) in list(_followed.items()):
        if (generator := reference()) is None:
            del _followed[address]
        elif known_state is None and not _was_seeded_here(generator):
            continue
        elif pickle.dumps(state := state_of(generator)) != known_state:
            states[key] = state
            _follow(key, generator, is_renewed=False)
    # From now on the notebook's pulled copy follows, and no longer the copy that it has replaced.
    for key, generator in _pulled_now:
        _follow(key, generator, id(generator) in _followed and _followed[id(generator)].state is None)
    _arrived_now.clear()
    _pulled_now.clear()
    return states


def _was_seeded_here(generator: Any) -> bool:
    if isinstance(generator, random.Random):
        return unseeded.has_seed(generator, _BLOCKS_SINCE_RENEWAL)
    return instance_of(generator, "numpy.random", "RandomState") and generator._bit_generator.seed_seq is None


def is_generator(value: Any) -> bool:
    return any(instance_of(value, *kind) for kind in _KINDS)


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if instance_of(generator, "torch", "Generator"):
        tensor = generator.get_state()
        return _core.read_memory(tensor.data_ptr(), tensor.numel())
    if instance_of(generator, "numpy.random", "RandomState"):
        return generator.get_state(legacy=False)
    return generator.state


def set_state(generator: Any, state: Any) -> None:
    """Takes a state that `moved` gave."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif instance_of(generator, "torch", "Generator"):
        import torch

        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif instance_of(generator, "numpy.random", "RandomState"):
        generator.set_state(state)
    elif instance_of(generator, "numpy.random", "SeedSequence"):
        # The number of its children can be set in no other way.
        generator.__init__(**state)
    else:
        generator.state = state
