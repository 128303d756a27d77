"""The random generators of a share."""

from __future__ import annotations

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import _core
from ..transport import memory


def _of_torch(device: torch.device) -> list[Any]:
    of_gpu = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [torch.default_generator, *of_gpu]


def states(device: torch.device) -> list[Tensor]:
    return [generator.get_state() for generator in _of_torch(device)]


def seed_for(piece: int, of_notebook: list[Tensor]) -> int:
    """Follows from the notebook's generators without drawing from them, so the order of the data does not change."""
    return _core.hash_bytes(b"%d:%b" % (piece, b"".join(map(memory.buffer_of, of_notebook)))) >> 1


def start(device: torch.device, origin: int | list[Tensor]) -> None:
    for index, generator in enumerate(_of_torch(device)):
        if isinstance(origin, int):
            generator.manual_seed(origin)
        else:
            generator.set_state(origin[index])


@contextlib.contextmanager
def left_alone(device: torch.device) -> Iterator[None]:
    before = states(device)
    try:
        yield
    finally:
        start(device, before)


def of_other_libraries() -> bytes:
    """The states of Python's and NumPy's global generators, whose draws cannot be traced to rows."""
    numpy = sys.modules.get("numpy.random")
    return pickle.dumps((random.getstate(), numpy and numpy.get_state(legacy=False)))
