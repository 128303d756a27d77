"""What decides a cell's work although no variable that it reads holds it: seeds, hooks and patches."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterable, Iterator, Set
from types import FunctionType, ModuleType
from typing import Any

from ...common import unseeded
from ...common.installed import is_users_module
from ...common.kinds import instance_of
from ...resuming.state import slots
from ...state import generators

_TYPED_SEEDS = range(10**8)
"""A longer seed is likely from the clock or from a draw, and then differs between sessions that do the same."""


def typed_seed_of(generator: Any) -> int | None:
    seed = None
    if instance_of(generator, "torch", "Generator"):
        seed = generator.initial_seed()
    elif isinstance(generator, random.Random):
        seed = unseeded.seed_given_to(generator)
    elif instance_of(generator, "numpy.random", "RandomState"):
        # Its first word is the seed until the first draw.
        state = generator.get_state(legacy=False)["state"]
        seed = int(state["key"][0]) if state.get("pos") == len(state.get("key", ())) else None
    elif instance_of(generator, "numpy.random", "BitGenerator"):
        seed = getattr(generator.seed_seq, "entropy", None)
    return seed if _is_typed(seed) else None


def typed_global_seeds() -> dict[str, int]:
    return {f"the seed of {module}": seed for module, seed in generators.last_seeds().items() if _is_typed(seed)}


def _is_typed(seed: Any) -> bool:
    return type(seed) is int and seed in _TYPED_SEEDS


def is_users_code(value: Any) -> bool:
    if type(value) is FunctionType:
        return is_users_module(value.__globals__.get("__name__"))
    return is_users_module((value if issubclass(type(value), type) else type(value)).__module__)


def users_hooks_on(tensor: Any) -> list[Any]:
    tables = (part for (how, _), part in slots.of(tensor).items() if how == "field" and isinstance(part, dict))
    return [hook for table in tables for hook in table.values() if _is_made_by_user(hook)]


def _is_made_by_user(code: Any) -> bool:
    return type(code) is functools.partial or (callable(code) and is_users_code(getattr(code, "__func__", code)))


def patches_in(modules: Iterable[ModuleType], attributes: Set[str]) -> Iterator[tuple[str, Any]]:
    """The user's code in the places of libraries that those attributes lead to, each with the name of its place."""
    pending: list[Any] = list(modules)
    seen = set(map(id, pending))
    for owner in pending:
        for name in sorted(attributes & vars(owner).keys()):
            part = vars(owner)[name]
            is_code = issubclass(type(part), FunctionType | functools.partial | type)
            if is_code and _is_made_by_user(part):
                yield f"{owner.__name__}.{name}", part
            elif issubclass(type(part), type | ModuleType) and id(part) not in seen:
                seen.add(id(part))
                pending.append(part)
