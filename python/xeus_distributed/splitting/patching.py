"""All that a split cell changes in torch and the frameworks while it runs."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.fx  # Imported before the patches, since it keeps the `Module.__call__` that it finds.
import torch.utils.checkpoint
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..common.import_hooks import when_imported, while_importing
from ..common.private_names import relied_on
from ..rank.frameworks.optimizers import with_wrapped_closure
from . import checkpoints, exchanges, graph
from .autosaves import Autosaves
from .crew import Job
from .frameworks import generation, others, trainers
from .gate import Gate
from .relay import Relay
from .sharing import Sharer

_LIGHTNING_LOGS = "trainer.connectors.logger_connector.logger_connector"
ADAPTERS: dict[str, Callable[[Any, Any], None]] = {
    "transformers.training_args": trainers.adapt_arguments,
    "transformers.trainer": trainers.adapt_trainer,
    "transformers.generation.utils": generation.adapt,
    f"lightning.pytorch.{_LIGHTNING_LOGS}": others.adapt_lightning,
    f"pytorch_lightning.{_LIGHTNING_LOGS}": others.adapt_lightning,
    "keras.callbacks": others.adapt_keras,
}


class PatchedTorch:
    """Puts a split cell's patches into torch and the frameworks, and takes them out again at `close`.

    It owns the gate, the sharer and the relay, and is the `AdaptedCell` that adapters get.
    """

    def __init__(self, job: Job, is_always: bool, autosaves: Autosaves, refresh: Callable[[], None]) -> None:
        self._autosaves = autosaves
        self.sharer = Sharer(job, is_always, self._starting_helpers)
        self.relay = Relay(self.sharer)
        self._refresh = refresh
        self.gate = Gate(self.sharer, self.relay, self._before_call)
        autosaves.is_at_rest, autosaves.want_next_call = self.is_at_rest, self.gate.take_next_calls
        self._call = self.gate.in_place_of_call()
        self._undo, self._at_the_end = contextlib.ExitStack(), contextlib.ExitStack()
        self._is_open = True
        self.seconds_in_loaders = 0.0
        self._adapted: dict[str, Any] = {}
        self.lift_others: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        """Lifts the patches that lie on top of these."""
        self._patch()
        for name in ADAPTERS:
            when_imported(name, functools.partial(_adapt_if_open, weakref.ref(self), name))
        # The compiler keeps what it finds at its import as torch's own.
        while_importing("torch._dynamo", self._lifted)

    def close(self) -> None:
        self._is_open = False
        with self._at_the_end, contextlib.closing(self.sharer), contextlib.closing(self.gate), self._undo:
            self.relay.end_step()

    def is_at_rest(self) -> bool:
        return not exchanges.is_in_piece() and not exchanges.is_in_backward()

    def _before_call(self) -> None:
        # Around a call without gradients, a loop may have switched its adapters off or swapped in averaged weights.
        if torch.is_grad_enabled() and self.is_at_rest():
            self._autosaves.before_pass()
        self._refresh()

    def _patch(self) -> None:
        self._undo.close()
        self.replace(torch.nn.Module, "__call__", lambda _: self._call)
        self.replace(torch.autograd, "_engine_run_backward", self._around_passes)
        self.replace(torch.utils.checkpoint, checkpoints.name_of_generator(), checkpoints.with_tapes)
        self.replace(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._timed)
        self._undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
        self._undo.enter_context(register_optimizer_step_post_hook(self._after_step))
        gc.callbacks.append(self._before_collection)
        self._undo.callback(gc.callbacks.remove, self._before_collection)
        for name, module in self._adapted.items():
            self.adapt(name, module)

    def adapt(self, name: str, module: Any) -> None:
        if self._is_open:
            self._adapted[name] = module
            with relied_on(name.partition(".")[0], "a split cell may share less, or draw no curves"):
                ADAPTERS[name](self, module)

    def replace(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        own = inspect.getattr_static(owner, name)
        self._undo.callback(_put_back, owner, name, own, wrapped := wrap(own))
        setattr(owner, name, wrapped)

    def set_until_the_end(self, owner: Any, name: str, value: Any) -> None:
        self._at_the_end.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    @contextlib.contextmanager
    def _lifted(self) -> Iterator[None]:
        """Takes the patches out for the block, in which helpers start or torch's compiler is imported.

        Helpers get all that the notebook has changed in libraries, and must not get these patches.
        """
        with self.lift_others():
            self._undo.close()
            try:
                yield
            finally:
                if self._is_open:
                    self._patch()

    @contextlib.contextmanager
    def _starting_helpers(self) -> Iterator[None]:
        with self._lifted(), others.outside_any_call():
            yield

    def _around_passes(self, run_engine: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            if self.is_at_rest() and self._autosaves.wants_next_pass() and not torch.compiler.is_compiling():
                with self._autosaves.around_backward(arguments[0], sys._getframe(1)):
                    return graph.run_pass(run_engine, arguments, options)
            if self.sharer.crew is None:
                return run_engine(*arguments, **options)
            return graph.run_pass(run_engine, arguments, options)

        return run

    def _timed(self, fetch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        thread = threading.get_ident()

        @functools.wraps(fetch)
        def timed(batches: Any) -> Any:
            __tracebackhide__ = True
            began_at = time.monotonic()
            try:
                return fetch(batches)
            finally:
                # The loop does not wait for what another thread fetches ahead.
                if threading.get_ident() == thread:
                    self.seconds_in_loaders += time.monotonic() - began_at

        return timed

    def _before_step(self, optimizer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return None
        self.gate.cast_weights.note_step()
        if self._autosaves.before_step(optimizer, sys._getframe(1)) and (options or len(arguments) > 1):
            return with_wrapped_closure(arguments, options, self._autosaves.computing)
        return None

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self._autosaves.after_step(optimizer, sys._getframe(1))
            self.sharer.steps = self._autosaves.steps

    def _before_collection(self, phase: str, details: dict[str, int]) -> None:
        """A snapshot may hold a model that refers to itself, which the user expects a full collection to free."""
        if phase == "start" and details["generation"] == 2:
            self.gate.drop_snapshots()


def _adapt_if_open(patched: weakref.ref[PatchedTorch], name: str, module: Any) -> None:
    if (living := patched()) is not None:
        living.adapt(name, module)


def _put_back(owner: Any, name: str, own: Any, wrapped: Any) -> None:
    """A patch that the cell has made on top of ours stays."""
    if inspect.getattr_static(owner, name) is wrapped:
        setattr(owner, name, own)
