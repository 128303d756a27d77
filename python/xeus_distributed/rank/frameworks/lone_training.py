"""Notices ranks that each train a model without the others, as they do when a loop for one GPU is run as it is."""

from __future__ import annotations

import array

from ... import _core
from ...common.cell_format import Description
from .. import link, messages
from ..training import tensors
from ..training.stepped import Stepped
from . import loaded_collectives, replicas

_LEAST_STEPS = 32
_STEPS_PER_CALL = 4
_ADVICE = (
    "{} all did the same training, each by itself, so together they are no faster than one. For a loop that was "
    "written for one GPU, add split=on"
)


class Traffic:
    """Counts a rank's collectives while it trains, since at the cell's end its process group may be gone."""

    def __init__(self) -> None:
        self._steps = self.calls = 0
        self._cell = self._steps_so_far = self._calls_at_first_step = 0

    def after_step(self) -> None:
        if self._cell != (cell := link.cell().number):
            self._cell, self._steps_so_far, self._calls_at_first_step = cell, 0, _calls_so_far()
        self._steps_so_far += 1
        # Asking at every power of two costs a step nothing.
        if self._steps_so_far.bit_count() == 1:
            self._steps, self.calls = self._steps_so_far, abs(_calls_so_far() - self._calls_at_first_step)

    def was_silent(self, cell: int) -> bool:
        return cell == self._cell and self._steps >= max(_LEAST_STEPS, _STEPS_PER_CALL * self.calls)


traffic = Traffic()


def _calls_so_far() -> int:
    collectives = loaded_collectives()
    return sum(collectives.calls_so_far().values()) if collectives is not None and collectives.has_peers() else 0


def report(cell: int, description: Description, stepped: Stepped, has_compared_a_model: bool) -> None:
    """Tells the supervisor of a rank that has trained with hardly any collectives.

    The supervisor warns if the ranks' weights are all equal, or if they differ and no result tells them apart.
    """
    trained = stepped.tensors()
    # XLA's ranks communicate inside its own programs.
    is_observed = all(tensor.device.type != "xla" for tensor in trained)
    if not (traffic.was_silent(cell) and trained and is_observed):
        return
    if not traffic.calls:
        link.send(messages.Likeness(cell, f"training {stepped.digests_of_weights()[1]}", _ADVICE, True, False))
    if not (has_compared_a_model or description["gather"]):
        sums = array.array("d", map(replicas.sum_of_sample, trained))
        link.send(messages.Replica(cell, "", _set_up_of(stepped), sums.tobytes()))


def _set_up_of(stepped: Stepped) -> str:
    """Ranks with other shapes or hyperparameters train apart on purpose, and are not compared."""
    groups = [group for optimizer in stepped.optimizers() for group in optimizer.param_groups]
    numbers = [[value for value in group.values() if type(value) in (int, float)] for group in groups]
    return f"{_core.hash_bytes(repr([numbers, list(map(tensors.shape_of, stepped.tensors()))]).encode()):x}"
