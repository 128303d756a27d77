"""The global random generators, once the notebook has seeded them. Until then every rank has a stream of its own."""

from __future__ import annotations

import functools
import itertools
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .. import _core
from ..import_hooks import when_imported
from . import Entry

_serials = itertools.count(1)
_seedings: dict[str, int] = {}
"""For each seeded module, a number that changes when it is seeded again, even with the same seed."""
_seeding_of_state: dict[int, int] = {}
_MOST_STATES = 1000
_unseeded_torch: int | None = None


def watch(earlier_cells: list[str]) -> None:
    """A seeded state looks like any other, so the functions that seed are wrapped."""
    if any(re.search(r"(?<![\w.])random\.seed\(|set_seed\(|seed_everything\(", cell) for cell in earlier_cells):
        _seedings["random"] = next(_serials)
    if "numpy.random" in sys.modules and sys.modules["numpy.random"].get_bit_generator().seed_seq is None:
        _seedings["numpy.random"] = next(_serials)
    when_imported("random", functools.partial(_wrap, "getstate", "setstate"))
    when_imported("numpy.random", functools.partial(_wrap, "get_state", "set_state"))
    when_imported("torch", functools.partial(_wrap_torch, "torch" in sys.modules))


def _after(module: Any, name: str, note: Callable[..., object]) -> Any:
    original = getattr(module, name)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        result = original(*arguments, **options)
        note(result, *arguments, *options.values())
        return result

    # With these, the wrapper is pickled by name, as the module's own function.
    wrapper.__module__, wrapper.__qualname__ = module.__name__, name
    setattr(module, name, wrapper)
    return wrapper


def _wrap(getter: str, setter: str, module: Any) -> None:
    """Libraries seed for a moment and put the old state back, which must not count as the user's seed."""
    key = module.__name__

    def seeded(_result: Any, seed: Any = None, *_: Any) -> None:
        _seedings[key] = 0 if seed is None else next(_serials)

    def read(state: Any, *_: Any) -> None:
        if len(_seeding_of_state) >= _MOST_STATES:
            del _seeding_of_state[next(iter(_seeding_of_state))]
        _seeding_of_state[hash(pickle.dumps(state))] = _seedings.get(key, 0)

    def restored(_result: Any, state: Any) -> None:
        _seedings[key] = _seeding_of_state.get(hash(pickle.dumps(state)), next(_serials))

    _after(module, "seed", seeded)
    _after(module, getter, read)
    _after(module, setter, restored)


def _wrap_torch(was_imported: bool, torch: Any) -> None:
    global _unseeded_torch
    # torch's own seeds have 53 bits or more.
    _unseeded_torch = None if was_imported and torch.initial_seed() < 1 << 32 else torch.initial_seed()

    def forget_seed(seed: int) -> None:
        global _unseeded_torch
        _unseeded_torch = seed

    torch.manual_seed = _after(torch.random, "manual_seed", lambda *_: _seedings.update(torch=next(_serials)))
    torch.seed = _after(torch.random, "seed", forget_seed)


def entries() -> Iterator[tuple[str, Entry]]:
    for module, getter, setter in (("random", "getstate", "setstate"), ("numpy.random", "get_state", "set_state")):
        if seeding := _seedings.get(module):
            state = getattr(sys.modules[module], getter)()
            yield module, Entry(module, _apply, (module, setter, state), seeding)
    torch: Any = sys.modules.get("torch")
    if torch is not None and (seed := torch.initial_seed()) != _unseeded_torch:
        on_gpu = _bytes_of(torch.cuda.get_rng_state()) if torch.cuda.is_initialized() else b""
        states = _bytes_of(torch.get_rng_state()), on_gpu
        yield "torch.random", Entry("torch", _apply_torch, (seed, *states), (seed, _seedings.get("torch")))


def _bytes_of(tensor: Any) -> bytes:
    return _core.read_memory(tensor.data_ptr(), tensor.numel())


def _apply(module: str, setter: str, state: Any) -> None:
    getattr(sys.modules[module], setter)(state)


def _apply_torch(seed: int, on_cpu: bytes, on_gpu: bytes) -> None:
    torch = sys.modules["torch"]
    # The state holds the seed too.
    torch.set_rng_state(torch.frombuffer(bytearray(on_cpu), dtype=torch.uint8))
    if torch.version.cuda or torch.version.hip:
        torch.cuda.manual_seed_all(seed)
    if on_gpu and torch.cuda.is_available():
        torch.cuda.set_rng_state_all(
            [torch.frombuffer(bytearray(on_gpu), dtype=torch.uint8)] * torch.cuda.device_count()
        )
