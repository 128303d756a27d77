"""Optuna's trials: all of a cell's ranks draw the same values, and a study in memory is not written to in a copy."""

from __future__ import annotations

import itertools
import os
from types import FunctionType, ModuleType
from typing import Any

from ...common import unseeded
from ...common.kinds import has_class_named, instance_of
from ...common.private_names import relied_on
from .. import rebuild, references


class _ReadOnlyStorage:
    """A trial's way to a copy of a storage in memory, where anything that it recorded would be lost."""

    def __init__(self, storage: Any) -> None:
        self._storage = storage

    def __getattr__(self, name: str) -> Any:
        if name.startswith("set_"):
            raise RuntimeError(
                "this trial's study is in the notebook's memory, where a rank cannot record anything. Create the study "
                'with storage="sqlite:///study.db", or call suggest_* in the notebook and send the values'
            )
        return getattr(self._storage, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return rebuild.same, (self._storage,)


def reduce(value: Any, pickler: Any) -> Any:
    if pickler.generators is None or not instance_of(value, "optuna.trial", "Trial"):
        return NotImplemented
    seed = None if pickler.generators.for_sweep else int.from_bytes(os.urandom(4))
    are_unseeded = list(map(_is_unseeded, _generators_of(value.study.sampler)))
    return rebuild.blank, (type(value),), (vars(value), seed, are_unseeded), None, None, _arrive


def _generators_of(sampler: Any) -> list[Any]:
    """A sampler makes each generator at its first draw, and may hold other samplers."""
    parts = references.reachable(
        sampler, lambda part: not issubclass(type(part), type | ModuleType | FunctionType), 10_000
    )
    return [part for part in parts.values() if has_class_named(part, "LazyRandomState")]


def _is_unseeded(lazy: Any) -> bool:
    with relied_on("optuna", "the ranks draw different values for one trial"):
        return lazy._rng is None or unseeded.is_unseeded(lazy._rng)
    return False


def _arrive(trial: Any, contents: tuple[dict[str, Any], int | None, list[bool]]) -> None:
    attributes, seed, are_unseeded = contents
    vars(trial).update(attributes)
    if instance_of(trial.storage, "optuna.storages", "InMemoryStorage"):
        trial.storage = _ReadOnlyStorage(trial.storage)
    if seed is None:
        # A sweep's trials would all draw the same. Optuna's own `n_jobs` seeds anew too.
        trial.study.sampler.reseed_rng()
        return
    # The storage records one value for the trial, so every rank has to draw that one.
    for place, lazy in enumerate(itertools.compress(_generators_of(trial.study.sampler), are_unseeded)):
        lazy.rng.seed([seed, place])
