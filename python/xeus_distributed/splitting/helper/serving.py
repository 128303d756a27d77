"""A helper's cell: it does what the notebook orders, one order at a time, until the notebook hangs up."""

from __future__ import annotations

import collections
import contextlib
import inspect
import os
import socket
import threading
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _core, reporting
from ...rank import link as rank_link
from .. import exchanges, shares
from ..check import comparison
from ..errors import HelperLost, Strayed, Unshared, describe
from ..guards import Guard
from ..state import generators, switches
from ..transport import memory, messages
from ..transport.link import Link
from ..transport.nccl import NcclPair
from .replicas import ModelReplica

BEAT_SECONDS = 0.5
Answer = tuple[Any, Sequence[Tensor | None]]


def serve(address: str) -> None:
    rank = int(os.environ["RANK"])
    orders, beats = (_connect(address, bytes([rank, channel])) for channel in range(2))
    threading.Thread(target=_beat, args=(beats,), daemon=True).start()
    # The notebook's own share gives the warnings. A check counts anything else that would show as printing.
    warnings.simplefilter("ignore")
    reporting.record_with(lambda *_: print("report"))
    vars(rank_link.cell())["show"] = lambda _: print("display")
    # A rank takes backward passes for the steps of a training that it has to save, and a helper has none.
    torch.autograd.backward = inspect.unwrap(torch.autograd.backward)
    _Helper(Link(orders, lambda: None)).serve()


def _connect(address: str, greeting: bytes) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect("\0" + address)
    connection.sendall(greeting)
    return connection


def _beat(beats: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while True:
            beats.send(b".", socket.MSG_NOSIGNAL)
            time.sleep(BEAT_SECONDS)


class _ThroughNotebook(exchanges.Exchange):
    """A helper's exchange: it sends its own statistics to the notebook, and gets those of all pieces back."""

    def __init__(self, link: Link, paths: _core.CodePaths) -> None:
        super().__init__()
        self._link, self._paths = link, paths

    def gather(self, part: exchanges.Part) -> Tensor:
        own = part()
        self.log += self._paths.unseen(lambda: self._swap(own))
        return self.log[-1]

    def _swap(self, own: Tensor) -> list[Tensor]:
        self._link.send(messages.Statistics(), [own])
        self._link.receive()
        if not (parts := self._link.take()):
            raise Unshared("another share has failed", may_pass=True)
        return parts


class _KeptShare(NamedTuple):
    """A share that may still get a backward pass."""

    share: shares.Share
    replica: ModelReplica
    trained: list[Tensor]
    guard: Guard
    is_checked: bool


class _Helper:
    """Holds a helper's tensors, replicas and unfinished calls, and carries out the notebook's orders on them."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._device = torch.device("cpu")
        self._tensors: dict[int, Tensor] = {}
        self._models: dict[int, messages.Model] = {}
        self._replicas: dict[int, ModelReplica] = {}
        self._guards: dict[int, Guard] = collections.defaultdict(Guard)
        self._calls: dict[int, _KeptShare] = {}
        self._whole_calls: list[int] = []
        self._totals: list[Any] = []
        self._failure: messages.Refusal | None = None
        """Why a backward pass that was handed on has failed."""

    def serve(self) -> None:
        while True:
            match order := self._link.receive():
                case messages.Connect():
                    self._connect(order)
                case messages.Forget():
                    self._forget(order)
                case messages.Weights():
                    self._take_weights(order)
                case messages.Model():
                    self._models[order.model] = order
                    self._replicas.pop(order.model, None)
                case messages.HandOn():
                    self._take_on(order, self._link.take())
                case messages.Collect():
                    self._link.send(*self._collect())
                case _:
                    self._link.send(*self._answer(order, self._link.take()))

    def _connect(self, order: messages.Connect) -> None:
        self._device = order.device
        if order.device.type == "cuda":
            torch.cuda.set_device(order.device)
        if order.file:
            self._link.nccl = NcclPair(order.file, False, order.device, lambda: None)

    def _forget(self, order: messages.Forget) -> None:
        tables: list[dict[int, Any]] = [self._tensors, self._models, self._replicas, self._calls]
        for table, keys in zip(tables, (order.tensors, order.models, order.models, order.calls), strict=True):
            for key in keys:
                table.pop(key, None)

    def _take_weights(self, order: messages.Weights) -> None:
        pairs = list(zip(order.keys, order.are_replaced, strict=True))
        values = self._link.take(
            [None if is_replaced else memory.bare(self._tensors[key]) for key, is_replaced in pairs]
        )
        for key, value in zip(order.keys, values, strict=True):
            tensor = self._tensors.setdefault(key, value)
            if tensor is not value and (tensor.data_ptr(), tensor.shape) != (value.data_ptr(), value.shape):
                tensor.requires_grad = tensor.requires_grad and (value.is_floating_point() or value.is_complex())
                tensor.data = value

    def _take_on(self, order: messages.HandOn, tensors: list[Any]) -> None:
        count = 0 if order.forward is None else len(order.forward.setting.inputs_need_grad)
        if order.backward is not None and self._failure is None:
            try:
                self._add_up(self._calls.pop(order.backward), tensors[count:])
            except Exception as error:
                # This order has no answer. `Collect` reports the failure, and the notebook then does the passes itself.
                self._failure = messages.Refusal(describe(error), may_pass=True)
        if order.forward is not None:
            self._link.send(*self._answer(order.forward, tensors[:count]))

    def _add_up(self, call: _KeptShare, gradients: list[Any]) -> None:
        learns, call.guard.knows_backward = call.is_checked or not call.guard.knows_backward, True
        how = messages.Pass(held=[], gives_held=False, keeps_graph=False)
        found = call.share.backward(gradients, how, call.trained, None, call.guard.backward, learns, self._totals)
        self._totals = found[len(call.share.inputs) :]

    def _collect(self) -> Answer:
        self._forget(messages.Forget([], [], self._whole_calls))
        answer = (messages.Gradients(), self._totals) if self._failure is None else (self._failure, [])
        self._whole_calls, self._totals, self._failure = [], [], None
        return answer

    def _answer(self, order: messages.Check | messages.Forward | messages.Backward, tensors: list[Any]) -> Answer:
        try:
            if isinstance(order, messages.Backward):
                return messages.Gradients(), self._backward(order, tensors)
            with self._prepared(order.setting) as replica:
                if isinstance(order, messages.Check):
                    return comparison.check(replica, order, tensors), ()
                return self._forward(replica, order, tensors)
        except HelperLost:
            raise
        except Unshared as refusal:
            return messages.Refusal(refusal.reason, refusal.may_pass, isinstance(refusal, Strayed)), ()
        except NameError as error:
            return messages.Refusal(f"{messages.LACKS_A_NAME} ({describe(error)})", may_pass=True), ()
        except Exception as error:
            # After a refusal the notebook runs the call itself, so an error in the user's code is raised there.
            traceback.print_exc()
            return messages.Refusal(f"it failed in a helper ({describe(error)})", may_pass=True), ()

    @contextlib.contextmanager
    def _prepared(self, setting: messages.Setting) -> Iterator[ModelReplica]:
        if (replica := self._replicas.get(setting.model)) is None or replica.is_spoilt:
            model = self._models[setting.model]
            replica = self._replicas[setting.model] = ModelReplica(
                model.layout, [self._tensors[key] for key in model.keys]
            )
        replica.prepare(setting.weights_need_grad)
        if torch.get_num_threads() != setting.threads:
            torch.set_num_threads(setting.threads)
        with switches.applied(setting.switches, for_good=True):
            yield replica

    def _forward(self, replica: ModelReplica, order: messages.Forward, tensors: list[Tensor]) -> Answer:
        count, written = len(order.setting.inputs_need_grad), [replica.tensors[index] for index in order.written]
        before = [memory.bare(tensor).clone() for tensor in written] if order.audit else []
        if order.seed is not None:
            generators.start(self._device, order.seed)
        guard = Guard() if order.kind is None else self._guards[order.kind]
        share, exchange = replica.new_share(order.setting, tensors[:count]), _ThroughNotebook(self._link, guard.forward)
        paths = None if order.kind is None else guard.forward
        with replica.unchanged(is_check=False):
            parts = share.forward(None if order.is_whole else exchange, paths, order.learns, order.kept)
        if any(need_grad := [output.requires_grad for output in parts.tensors]):
            self._calls[order.call] = _KeptShare(share, replica, replica.trained(), guard, order.learns)
            if order.is_whole:
                self._whole_calls.append(order.call)
        answer = [*parts.tensors, *(memory.bare(tensor).clone() for tensor in written)]
        if order.audit:
            generators.start(self._device, tensors[2 * count :])
            with memory.holding_other_data(written, before):
                of_notebook = replica.new_share(order.setting, tensors[count : 2 * count])
                again = of_notebook.forward(exchanges.Replay(exchange.log))
            answer += [output.detach() for output in again.tensors]
        return messages.Outputs(parts.layout, need_grad, share.reads), answer

    def _backward(self, order: messages.Backward, gradients: list[Any]) -> list[Any]:
        share, replica, trained, guard, _ = self._calls[order.call]
        # A later forward may have left other globals, and other weights frozen.
        replica.prepare(order.weights_need_grad)
        exchange = _ThroughNotebook(self._link, guard.backward)
        return share.backward(gradients, order.how, trained, exchange, guard.backward, order.learns)
