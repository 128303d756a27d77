"""All that a split cell changes in torch while it runs."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch
import torch.fx  # It keeps `Module.__call__` as it is at its import.
import torch.utils.checkpoint
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..common.import_hooks import while_importing
from . import checkpoints, exchanges, graph
from .crew import Job
from .gate import Gate
from .sharing import Sharer


class Training(Protocol):
    """What else in the cell follows its steps."""

    @property
    def steps(self) -> int: ...

    def before_step(self, optimizer: Any, frame: FrameType) -> None: ...

    def after_step(self, frame: FrameType) -> None: ...

    def between_steps(self) -> None: ...


class PatchedTorch:
    def __init__(self, job: Job, is_always: bool, training: Training) -> None:
        self._training = training
        self.sharer = Sharer(job, is_always, self._lifted)
        self.gate = Gate(self.sharer, is_always, training.between_steps)
        self._call = self.gate.in_place_of_call()
        self._undo = contextlib.ExitStack()
        self._is_open = True
        self._patch()
        # The compiler keeps what it finds at its import as torch's own.
        while_importing("torch._dynamo", self._lifted)

    def close(self) -> None:
        self._is_open = False
        try:
            self._undo.close()
        finally:
            self.gate.close()
            self.sharer.close()

    def is_at_rest(self) -> bool:
        return not exchanges.is_in_piece() and not exchanges.is_in_backward()

    def _patch(self) -> None:
        self._undo.close()
        self._replace(torch.nn.Module, "__call__", lambda _: self._call)
        self._replace(torch.autograd, "_engine_run_backward", graph.noting_wanted_outputs)
        self._replace(torch.utils.checkpoint, "_checkpoint_without_reentrant_generator", checkpoints.with_tapes)
        self._undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._undo.enter_context(register_optimizer_step_post_hook(self._after_step))
        gc.callbacks.append(self._before_collection)
        self._undo.callback(gc.callbacks.remove, self._before_collection)

    def _replace(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, wrap(getattr(owner, name)))

    @contextlib.contextmanager
    def _lifted(self) -> Iterator[None]:
        """Ranks get all that the notebook has changed in torch, and helpers must not get this."""
        self._undo.close()
        try:
            yield
        finally:
            if self._is_open:
                self._patch()

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._training.before_step(optimizer, sys._getframe(1))

    def _after_step(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self._training.after_step(sys._getframe(1))
            self.sharer.steps = self._training.steps

    def _before_collection(self, phase: str, details: dict[str, int]) -> None:
        """A snapshot may hold a model that refers to itself, which the user expects a full collection to free."""
        if phase == "start" and details["generation"] == 2:
            self.gate.drop_snapshots()
