"""Optuna's trials: all of a cell's ranks draw the same values, and a study in memory gets what they record."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import os
import time
import weakref
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from ...common import place, unseeded
from ...common.kinds import has_class_named, instance_of
from ...common.private_names import relied_on
from .. import rebuild, references

_sent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
"""The notebook's trials that ranks have got, by id."""
_written_by_first_rank: weakref.WeakKeyDictionary[Any, set[tuple[str, Any]]] = weakref.WeakKeyDictionary()
_repeat_write: list[Callable[..., None]] = []
_choose_rank: list[Callable[[str], int]] = []
_ANSWERS = "xeus_distributed:should_prune"


def repeat_writes_with(send: Callable[..., None]) -> None:
    """In a rank. `send` has `record_in_notebook` called with its arguments."""
    _repeat_write[:] = [send]


def choose_ranks_with(choose: Callable[[str], int]) -> None:
    """In a rank. `choose` gives every rank the one that first came to a topic."""
    _choose_rank[:] = [choose]


def _should_prune(trial: Any, sending: int | None, got: list[bool]) -> bool:
    """For a storage that the ranks share. A pruner may record its verdict there, and give it only to who asks first."""
    if place.world_size == 1 or not _choose_rank:
        return type(trial).should_prune(trial)
    call, key = len(got), f"{_ANSWERS}:{sending}"
    is_asker = _choose_rank[0](f"{key} {trial.number} {call}") == place.rank
    while len(answers := trial.storage.get_trial_system_attrs(trial._trial_id).get(key, "")) <= call:
        if is_asker:
            answers += "1" if type(trial).should_prune(trial) else "0"
            trial.storage.set_trial_system_attr(trial._trial_id, key, answers)
        else:
            time.sleep(0.02)
    got.append(answers[call] == "1")
    return got[-1]


class _CopiedStorage:
    """A rank's copy of a storage in memory. What a trial records there is repeated in the notebook's."""

    def __init__(self, storage: Any) -> None:
        self._storage = storage
        self.sent_trials: dict[int, int] = {}
        """By its number in the storage, each trial's id in the notebook."""

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._storage, name)
        return functools.partial(self._write, member) if name.startswith("set_") else member

    def _write(self, method: Any, *arguments: Any, **options: Any) -> None:
        number, key, *rest = inspect.signature(method).bind(*arguments, **options).args
        if number not in self.sent_trials or method.__name__.startswith(("set_study", "set_trial_state")):
            raise RuntimeError(
                "this study is in the notebook's memory, where a rank can record only a trial's own parameters, "
                'reports and attributes. Create it with storage="sqlite:///study.db"'
            )
        method(number, key, *rest)
        _repeat_write[0](self.sent_trials[number], place.rank, method.__name__, key, *rest)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return rebuild.same, (self._storage,)


def record_in_notebook(address: int, rank: int, method: str, key: Any, *rest: Any) -> None:
    """Where the ranks differ, as in the losses that they report, rank 0's value counts."""
    trial = _sent[address]
    written = _written_by_first_rank.setdefault(trial, set())
    if (method, key) not in written or rank == 0:
        written.update([(method, key)] if rank == 0 else [])
        with relied_on("optuna", "a study in memory misses what its trials record in ranks"):
            getattr(trial.storage, method)(trial._trial_id, key, *rest)
            trial._cached_frozen_trial = copy.deepcopy(trial.storage.get_trial(trial._trial_id))


def reduce(value: Any, pickler: Any) -> Any:
    if pickler.generators is None or not instance_of(value, "optuna.trial", "Trial"):
        return NotImplemented
    seed = None if pickler.generators.for_sweep else int.from_bytes(os.urandom(4))
    are_unseeded = list(map(_is_unseeded, _generators_of(value.study.sampler)))
    _sent[id(value)] = value
    return rebuild.blank, (type(value),), (vars(value), id(value), seed, are_unseeded), None, None, _arrive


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


def _arrive(trial: Any, contents: tuple[dict[str, Any], int, int | None, list[bool]]) -> None:
    attributes, address, seed, are_unseeded = contents
    vars(trial).update(attributes)
    if _repeat_write and instance_of(trial.storage, "optuna.storages", "InMemoryStorage"):
        with relied_on("optuna", "a study in memory misses what its trials record in ranks"):
            if type(trial.study._storage) is not _CopiedStorage:
                trial.study._storage = _CopiedStorage(trial.storage)
            trial.storage = trial.study._storage
            trial.storage.sent_trials[trial._trial_id] = address
    elif _choose_rank:
        trial.should_prune = functools.partial(_should_prune, trial, seed, [])
    if seed is None:
        # A sweep's trials would all draw the same. Optuna's own `n_jobs` seeds anew too.
        trial.study.sampler.reseed_rng()
        return
    # The storage records one value for the trial, so every rank has to draw that one.
    for position, lazy in enumerate(itertools.compress(_generators_of(trial.study.sampler), are_unseeded)):
        lazy.rng.seed([seed, position])
