"""How the pieces of a batch add up what BatchNorm and losses need of all rows."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .errors import Unshared

Part = Callable[[], Tensor]
"""Computes one piece's statistics, as a vector that starts with how many numbers they are of."""


class Exchange:
    """Gets a piece the statistics of all pieces, as a matrix with a row for each."""

    is_differentiable = False

    def __init__(self) -> None:
        self.log: list[Tensor] = []

    def gather(self, part: Part) -> Tensor:
        """This base class is for a piece that is the whole batch."""
        self.log.append(part()[None])
        return self.log[-1]

    def reducing(self, parts: Tensor) -> contextlib.AbstractContextManager[None]:
        """For the block in which a piece's losses, one for each element, become one number."""
        return contextlib.nullcontext()


class Replay(Exchange):
    """Gives the matrices of an earlier run, and logs the piece's own parts. Past their end, the piece is alone."""

    def __init__(self, given: list[Tensor]) -> None:
        super().__init__()
        self._given = given

    def gather(self, part: Part) -> Tensor:
        own = super().gather(part)
        given = self._given[len(self.log) - 1] if len(self.log) <= len(self._given) else own
        if given.shape[1] != own.shape[1]:
            raise Unshared("its BatchNorm layers or losses depend on the number of rows")
        return given


class _Running:
    """The piece that this process is running, if any, with its exchange and its thread."""

    is_in_piece = False
    exchange: Exchange | None = None
    thread = 0


_running = _Running()
_replacements: dict[str, Callable[..., Any]] = {}
plain: dict[str, Callable[..., Any]] = {}
"""What `torch.nn.functional` has under each replaced name outside a piece."""


def replace(name: str, function: Callable[..., Any]) -> None:
    """Makes the function stand for the one of that name in `torch.nn.functional` while a piece runs."""
    _replacements[name] = function


def is_in_piece() -> bool:
    return _running.is_in_piece


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def current() -> Exchange | None:
    """The running piece's exchange, on the piece's thread or in a backward pass.

    Checkpointing runs a forward again on autograd's thread. Any other thread has a model of its own.
    """
    return _running.exchange if threading.get_ident() == _running.thread or is_in_backward() else None


@contextlib.contextmanager
def exchanging(exchange: Exchange | None) -> Iterator[None]:
    """For a piece's forward or backward pass. None is for the whole batch, with torch's own functions."""
    before, functions = dict(vars(_running)), {name: getattr(functional, name) for name in _replacements}
    try:
        if not _running.is_in_piece:
            plain.update(functions)
        _running.is_in_piece, _running.exchange, _running.thread = True, exchange, threading.get_ident()
        vars(functional).update(plain if exchange is None else _replacements)
        yield
    finally:
        vars(functional).update(functions)
        _running.__dict__ = before
