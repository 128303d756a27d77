"""The global random generators, once the notebook has seeded them. Until then every rank has a stream of its own.

After a cell the notebook's generators are where rank 0 left them.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import itertools
import pickle
import random
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from types import CellType
from typing import Any

from .. import _core
from ..common import gpu_placement, place, unseeded
from ..common.import_hooks import when_imported
from . import Entry

_serials = itertools.count(1)
_seedings: dict[str, int] = {}
"""For each seeded module, a number that changes when it is seeded again, even with the same seed."""
_last_seeds: dict[str, tuple[int, Any]] = {}
"""By module, the latest seed after its number in `_seedings`."""
_seeding_of_state: dict[int, int] = {}
_MOST_STATES = 1000
_unseeded_torch: int | None = None
_ON_GPU = "torch.cuda"
_gpu_state: int | bytes = 0
"""The GPU's seed, or where rank 0 left its generator, while reading that generator would start CUDA."""
_last_told: dict[str, int] = {}
"""In a rank: by module, the digest of the state that the rank last got or reported."""
_wrappers: list[Any] = []
_METHODS = {"random": ("getstate", "setstate"), "numpy.random": ("get_state", "set_state")}


def watch(earlier_cells: list[str]) -> None:
    """Wraps the functions that seed, since a state alone shows neither a repeated seed nor a library's restore."""
    unseeded.watch(earlier_cells)
    if unseeded.has_seed(random.random.__self__):  # type: ignore[attr-defined]
        _seedings["random"] = next(_serials)
    if "numpy.random" in sys.modules and sys.modules["numpy.random"].get_bit_generator().seed_seq is None:
        _seedings["numpy.random"] = next(_serials)
    for module, methods in _METHODS.items():
        when_imported(module, functools.partial(_wrap, *methods))
    when_imported("torch", functools.partial(_wrap_torch, "torch" in sys.modules))
    _replace_earlier_references()


def _replace_earlier_references() -> None:
    """Gives the wrappers to whoever has the functions already, as after `from numpy.random import seed`."""
    wrappers = {id(wrapper.__wrapped__): wrapper for wrapper in _wrappers}
    for holder in gc.get_referrers(*(wrapper.__wrapped__ for wrapper in _wrappers)):
        if type(holder) is CellType:
            holder.cell_contents = wrappers[id(holder.cell_contents)]
        elif type(holder) is list:
            holder[:] = [wrappers.get(id(item), item) for item in holder]
        # A class's dictionary must not be written to directly.
        elif type(holder) is dict and "__wrapped__" not in holder and "__module__" not in holder:
            holder.update({name: wrappers[id(value)] for name, value in holder.items() if id(value) in wrappers})


def _note_calls_of(module: Any, name: str, note: Callable[..., object]) -> Any:
    """Replaces the module's function with a wrapper that passes each call's result and arguments to `note`."""

    @functools.wraps(getattr(module, name))
    def wrapper(*arguments: Any, **options: Any) -> Any:
        result = wrapper.__wrapped__(*arguments, **options)
        note(result, *arguments, *options.values())
        return result

    _wrappers.append(wrapper)
    # With these names, the wrapper is pickled by name, as the module's own function.
    wrapper.__module__, wrapper.__qualname__ = module.__name__, name
    setattr(module, name, wrapper)
    return wrapper


def _wrap(getter: str, setter: str, module: Any) -> None:
    """Wraps a module's `seed`, and the getter and setter of its state.

    Libraries seed for a moment and put the old state back, which must not count as the user's seed.
    """
    key = module.__name__

    def seeded(_result: Any, seed: Any = None, *_: Any) -> None:
        _seedings[key] = 0 if seed is None else next(_serials)
        _last_seeds[key] = _seedings[key], seed

    def read(state: Any, *_: Any) -> None:
        if len(_seeding_of_state) >= _MOST_STATES:
            del _seeding_of_state[next(iter(_seeding_of_state))]
        _seeding_of_state[hash(pickle.dumps(state))] = _seedings.get(key, 0)

    def restored(_result: Any, state: Any) -> None:
        _seedings[key] = _seeding_of_state.get(hash(pickle.dumps(state)), next(_serials))

    _note_calls_of(module, "seed", seeded)
    _note_calls_of(module, getter, read)
    _note_calls_of(module, setter, restored)


def _wrap_torch(was_imported: bool, torch: Any) -> None:
    global _unseeded_torch
    # A seed that torch chose itself has 53 bits or more, so a short one is the user's.
    _unseeded_torch = None if was_imported and torch.initial_seed() < 1 << 32 else torch.initial_seed()

    def forget_seed(seed: int) -> None:
        global _unseeded_torch
        _unseeded_torch, _seedings[_ON_GPU] = seed, 0

    torch.manual_seed = _note_calls_of(torch.random, "manual_seed", lambda *_: _seedings.update(torch=next(_serials)))
    torch.seed = _note_calls_of(torch.random, "seed", forget_seed)
    if torch.version.cuda or torch.version.hip:
        for name in ("manual_seed", "manual_seed_all"):
            setattr(torch.cuda, name, _note_calls_of(torch.cuda.random, name, _note_gpu_seed))
        if _unseeded_torch is None:
            _note_gpu_seed(None, torch.initial_seed())


def _note_gpu_seed(_result: Any, seed: Any) -> None:
    global _gpu_state
    _gpu_state, _seedings[_ON_GPU] = int(seed), next(_serials)


def last_seeds() -> dict[str, Any]:
    """The seeds of `random` and NumPy, unless their generators have been given another state since."""
    return {module: seed for module, (seeding, seed) in _last_seeds.items() if _seedings[module] == seeding}


def seedings() -> dict[str, object]:
    """For each module whose generator is seeded, what changes when it is seeded again."""
    by_module: dict[str, object] = {
        module: _seedings[module] for module in (*_METHODS, _ON_GPU) if _seedings.get(module)
    }
    torch: Any = sys.modules.get("torch")
    if torch is not None and (seed := torch.initial_seed()) != _unseeded_torch:
        by_module["torch"] = seed, _seedings.get("torch")
    return by_module


def entries(sent: Mapping[str, Any] | None = None) -> Iterator[tuple[str, Entry]]:
    """`sent` has the versions that a group's ranks are at."""
    for module, seeding in seedings().items():
        state, name = _read(module), "torch.random" if module == "torch" else module
        earlier_seeding, earlier_digest = (sent or {}).get(name, (None, None))
        arguments = module, state, earlier_digest if earlier_seeding == seeding else None
        yield name, Entry("torch" if module == _ON_GPU else module, _apply, arguments, (seeding, _digest_of(state)))


def seeded_modules() -> list[str]:
    return [module for module in seedings() if module != _ON_GPU]


def states_of(modules: list[str]) -> dict[str, Any]:
    return {module: _read(module) for module in modules}


def put_back(states: Mapping[str, Any]) -> None:
    for module, state in states.items():
        _write(import_module(module).__name__, state)


def have_left(states: dict[str, Any]) -> bool:
    """Whether any generator has moved on from these states."""
    return any(_digest_of(_read(module)) != _digest_of(state) for module, state in states.items())


@contextlib.contextmanager
def at(states: dict[str, Any]) -> Iterator[None]:
    """In a rank: the block draws what the notebook drew from these states, and leaves the generators as they were."""
    present = {module: _read(import_module(module).__name__) for module in states}
    try:
        for module, state in states.items():
            _write(module, state)
        yield
    finally:
        for module, state in present.items():
            _write(module, state)


def _digest_of(state: Any) -> int:
    return zlib.crc32(pickle.dumps(state))


def _read(module: str) -> Any:
    if module in _METHODS:
        return inspect.unwrap(getattr(sys.modules[module], _METHODS[module][0]))()
    torch = sys.modules["torch"]
    if module == "torch":
        return _bytes_of(torch.get_rng_state())
    # After a fault on the device, every call to CUDA raises.
    with contextlib.suppress(RuntimeError):
        if torch.cuda.is_initialized():
            return _bytes_of(torch.cuda.get_rng_state())
    return _gpu_state


def _write(module: str, state: Any) -> None:
    if module in _METHODS:
        inspect.unwrap(getattr(sys.modules[module], _METHODS[module][1]))(state)
    elif module == "torch":
        # The state holds the seed too.
        sys.modules["torch"].set_rng_state(_tensor_of(state))
    else:
        _write_to_gpus(state)


def _write_to_gpus(state: int | bytes) -> None:
    global _gpu_state
    _gpu_state, cuda = state, sys.modules["torch"].cuda
    if isinstance(state, int):
        inspect.unwrap(cuda.manual_seed_all)(state)
    elif gpu_placement.is_chosen_here() and cuda.is_available():
        # CUDA is started first. Otherwise torch would defer the state, and let any deferred seed overwrite it.
        cuda.init()
        cuda.set_rng_state_all([_tensor_of(state)] * cuda.device_count())
    elif cuda.is_initialized():
        cuda.set_rng_state(_tensor_of(state))


def _bytes_of(tensor: Any) -> bytes:
    return _core.read_memory(tensor.data_ptr(), tensor.numel())


def _tensor_of(state: bytes) -> Any:
    return sys.modules["torch"].frombuffer(bytearray(state), dtype=sys.modules["torch"].uint8)


def _apply(module: str, state: Any, drawn_from: int | None) -> None:
    """In a rank: sets a generator to the notebook's state.

    `drawn_from` is the digest of the state that the group was last at, if the notebook has not seeded since. A rank
    other than 0 whose generator is elsewhere then keeps its own stream.
    """
    if drawn_from is not None and place.rank > 0 and _digest_of(_read(module)) != drawn_from:
        return
    _write(module, state)
    _last_told[module] = _digest_of(state)


def moved() -> dict[str, Any]:
    """In rank 0: by module, the state of each generator that has moved."""
    states = {module: _read(module) for module in _last_told}
    states = {module: state for module, state in states.items() if _digest_of(state) != _last_told[module]}
    _last_told.update((module, _digest_of(state)) for module, state in states.items())
    return states


def states_in_rank() -> dict[str, Any]:
    """The states of the generators that the notebook has seeded."""
    return {module: _read(module) for module in _last_told}


def digests_if_moved() -> dict[str, int]:
    """In a rank: the digest of each of the notebook's generators that the rank has drawn from or seeded."""
    digests = {module: _digest_of(_read(module)) for module in _last_told}
    return {module: digest for module, digest in digests.items() if digest != _last_told[module] and module != _ON_GPU}


def move_on(states: Mapping[str, Any]) -> None:
    """In the notebook: moves the generators to the states that `moved` gave."""
    for module in states.keys() & seedings().keys():
        _write(module, states[module])
