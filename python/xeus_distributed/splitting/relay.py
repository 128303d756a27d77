"""Shares out whole micro-batches of one optimizer step, for batches that have too few rows to cut.

The trainer's own code still runs each micro-batch in the notebook, in order. A helper has run the model on it ahead of
time, so the model's call returns at once, and the helper does the backward pass while the notebook goes on. Helpers'
gradients arrive once, at the end of the step. What was run ahead is used only if the real call turns out the same.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..rank.training.tensors import parameters_of
from . import closeness, cuts, exchanges, guards, layouts, redoing, shares
from .calls import Reports, serials
from .errors import OwnTurn, Strayed, Unshared, WithChildren
from .following import CallKind
from .layouts import Parts
from .preparing import CallRequest, PreparedCall
from .redoing import Recipe
from .sharing import Sharer
from .state import checksums, generators
from .state.snapshots import OwnProperty
from .transport import memory, messages
from .transport.link import Link
from .weighing import Work

_MOST_MISSES = 3
_KEPT_BYTES = 256 << 20
_READ_NO_GRADIENTS = ("xeus_distributed.", "torch._dynamo.", "torch._subclasses.")
_MANNER = "whole"


@dataclasses.dataclass
class _Ahead:
    """A micro-batch that a helper has been told to run."""

    index: int
    order: messages.Forward
    arguments: Parts


@dataclasses.dataclass
class _Lane:
    """One helper's part in a step."""

    link: Link
    waiting: list[int]
    ahead: _Ahead | None = None
    deferred: list[tuple[RelayedCall, Sequence[Any]]] = dataclasses.field(default_factory=list)
    """The calls whose gradients only the helper has so far, each with those of its outputs."""


@dataclasses.dataclass
class _StepPlan:
    """How one step's micro-batches are shared out, and the state of the weights that the helpers run them with."""

    first: PreparedCall
    keywords: dict[str, Any]
    work: Work
    kind: CallKind
    lanes: list[_Lane]
    versions: list[int]
    checksums: list[int]


@dataclasses.dataclass
class RelayedCall:
    """A micro-batch's call whose forward a helper has run. Its backward pass goes to that helper if it can."""

    relay: Relay
    lane: _Lane
    serial: int
    recipe: Recipe
    need_grad: list[bool]
    reports: Reports

    def backward(self, gradients: Sequence[Any], how: messages.Pass) -> list[Any]:
        if self.relay.defer(self, gradients, how):
            return [None] * (len(self.recipe.inputs) + len(self.recipe.trained))
        self.reports.redone("")
        alone = redoing.differentiable_gradients if torch.is_grad_enabled() else redoing.gradients_alone
        return alone(self.recipe, gradients, how)


class Relay:
    """Has helpers run a step's micro-batches ahead of time, and adds their gradients up at the step's end.

    An adapter says where a step and each of its micro-batches begin and end. The gate brings the calls.
    """

    def __init__(self, sharer: Sharer) -> None:
        self._sharer, sharer.is_relaying = sharer, self.is_busy
        self._batches: Sequence[Mapping[str, Any]] = ()
        self._trusts_versions = False
        self._plan: _StepPlan | None = None
        self._index: int | None = None
        self._calls = self._misses = 0
        self._watching = contextlib.ExitStack()
        self._had_one_call = False
        self.is_in_own_backward = False
        """Whether the trainer itself is running the backward pass, which asks for nothing but the weights' `.grad`."""

    def begin_step(self, batches: Sequence[Mapping[str, Any]], trusts_versions: bool) -> None:
        """With `trusts_versions`, none of the user's code runs between the calls, so no weight is written unseen."""
        self.end_step()
        self._batches, self._trusts_versions = batches if self._misses < _MOST_MISSES else (), trusts_versions

    def enter(self, batch: Any) -> None:
        self._index = next((index for index, known in enumerate(self._batches) if known is batch), None)
        self._calls = 0
        if self._index is None:
            self.end_step()

    def leave(self) -> None:
        index, self._index, self._had_one_call = self._index, None, self._calls == 1
        if index is None or index == len(self._batches) - 1:
            self.end_step()
        elif self._plan is not None:
            with contextlib.suppress(Unshared), self._sharer.talking():
                for lane in self._plan.lanes:
                    self._hand_on(lane)

    def history(self) -> tuple[bool, int]:
        return self._had_one_call, self._misses

    def go_on_from(self, history: tuple[bool, int]) -> None:
        self._had_one_call, self._misses = history

    def processes(self) -> int:
        return 1 if self._plan is None else self._plan.first.pieces

    def is_busy(self) -> bool:
        """While this holds, the helpers can take no other order."""
        return self._plan is not None

    def share(self, request: CallRequest, given: tuple[Any, ...]) -> tuple[RelayedCall, Parts] | None:
        """For an outermost call. None leaves it to be shared by rows."""
        # A reentrant checkpoint calls layers again in the backward pass.
        if self._index is None or exchanges.is_in_backward():
            return None
        self._calls += 1
        # The user's own loss may call the model again to repeat its draws, so it first has to be seen to call it once.
        if self._plan is None and self._calls == 1 and (self._trusts_versions or self._had_one_call):
            self._batches, self._index = self._batches[self._index :], 0
            self._plan = self._plan_for(request, *given)
        if self._plan is None:
            return None
        if self._calls > 1:
            self._misses += 1
            raise WithChildren("the trainer makes several calls for each micro-batch")
        lane = next((lane for lane in self._plan.lanes if lane.ahead and lane.ahead.index == self._index), None)
        if lane is None:
            raise WithChildren(self._sharer.why_alone) if self._sharer.why_alone else OwnTurn()
        try:
            with self._sharer.talking():
                return self._pick_up(self._plan, lane, request)
        except Unshared as refusal:
            raise WithChildren(refusal.reason) from None

    def _plan_for(self, request: CallRequest, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _StepPlan | None:
        count, inputs, sharer = len(self._batches), request.arguments.tensors, self._sharer
        if (
            count < 2
            or arguments
            or not inputs
            or not torch.is_grad_enabled()
            or any(tensor.requires_grad for tensor in inputs)
        ):
            return None
        device = memory.device_of(next(parameters_of(request.module)))
        if sharer.why_alone or cuts.rows_in(inputs, 0) >= sharer.preparer.processes_for(device):
            return None
        per_call = request.followed.work_for(request.size)
        output_bytes = 0 if request.wants_only_loss else per_call.output_bytes * count
        work = per_call._replace(
            flops=per_call.flops * count, operators=per_call.operators * count, output_bytes=output_bytes
        )
        prepared = sharer.preparer.prepare(request, count, work)
        kind, tensors = prepared.kind(waits=False, manner=_MANNER), prepared.snapshot.tensors
        kind.calls += 1
        is_refused = kind.verdict is None and kind.calls < kind.check_at
        # The outputs' gradients are kept until the step's end, in case a helper is lost.
        if is_refused or output_bytes / 2 > _KEPT_BYTES or any(map(shares.has_hooks, tensors)):
            return None
        with sharer.talking():
            crew = sharer.started(prepared.device)
            links = crew.links[: prepared.pieces - 1]
            sums = crew.send_model(request.followed.serial, prepared.snapshot, links)
            # The last micro-batch is the notebook's, so that the helpers' last backward passes run beside it.
            lanes = [
                _Lane(link, [index for index in range(count) if (count - 1 - index) % prepared.pieces == place])
                for place, link in enumerate(links, 1)
            ]
            self._plan = _StepPlan(prepared, keywords, work, kind, lanes, [tensor._version for tensor in tensors], sums)
            for lane in lanes:
                self._hand_on(lane)
        return self._plan

    def _hand_on(self, lane: _Lane, call: RelayedCall | None = None, gradients: Sequence[Any] = ()) -> None:
        """A helper gets a backward pass and its next forward together, since it takes no order while it works."""
        assert self._plan is not None
        if lane.ahead is None and lane.waiting:
            lane.ahead = ahead = self._foresee(self._plan, lane.waiting.pop(0))
            order = messages.HandOn(None if call is None else call.serial, ahead.order)
            lane.link.send(order, [*ahead.arguments.tensors, *gradients])
        elif call is not None:
            lane.link.send(messages.HandOn(call.serial, None), gradients)

    def _foresee(self, plan: _StepPlan, index: int) -> _Ahead:
        """Predicts a micro-batch's call: the first one's keywords, with this batch's values for the first batch's."""
        first, batch = self._batches[0], self._batches[index]
        keywords = {name: batch.get(name) if name in first else value for name, value in plan.keywords.items()}
        arguments = layouts.take_apart(((), keywords))
        setting = plan.first.setting._replace(
            arguments=arguments.layout, inputs_need_grad=[False] * len(arguments.tensors)
        )
        seed = generators.seed_for(index, generators.states(plan.first.device))
        verdict = plan.kind.verdict
        kept = verdict.scalars if verdict is not None and plan.first.request.wants_only_loss else None
        order = messages.Forward(setting, next(serials), plan.kind.serial, seed=seed, kept=kept, is_whole=True)
        return _Ahead(index, order, arguments)

    def _pick_up(self, plan: _StepPlan, lane: _Lane, request: CallRequest) -> tuple[RelayedCall, Parts]:
        assert lane.ahead is not None
        ahead, lane.ahead, kind = lane.ahead, None, plan.kind
        answer, outputs = lane.link.receive(), lane.link.take()
        prepared = self._sharer.preparer.prepare(request, len(self._batches), plan.work)
        if not self._is_as_foreseen(plan, ahead, prepared):
            self._misses += 1
            raise Unshared("the trainer changes its micro-batches or its model between their calls")
        order, is_due = ahead.order, kind.verdict is None or kind.calls >= kind.check_at
        if kind.verdict is None and kind.calls < kind.check_at:
            raise Unshared(kind.reason)
        if is_due or (isinstance(answer, messages.Refusal) and answer.has_strayed):
            order = order._replace(kind=kind.serial, learns=True, kept=None)
            with self._sharer.judging(prepared, kind) if is_due else contextlib.nullcontext():
                answer, outputs = self._check(prepared, kind, lane.link, order)
        else:
            kind.unchecked_since = kind.unchecked_since or self._sharer.steps + 1
        if isinstance(answer, messages.Refusal):
            raise Unshared(answer.reason)
        assert kind.verdict is not None
        if len(outputs) != len(kind.verdict.output_dims):
            raise Strayed
        recipe = self._recipe(prepared, kind.verdict if order.kept is None else kind.verdict.for_scalars(), order)
        request.followed.shared_calls += 1
        call = RelayedCall(self, lane, order.call, recipe, answer.need_grad, self._sharer.reports_for(request, kind))
        return call, Parts(answer.layout, outputs, kind.output_code)

    def _is_as_foreseen(self, plan: _StepPlan, ahead: _Ahead, now: PreparedCall) -> bool:
        then, tensors = plan.first.snapshot, now.snapshot.tensors
        return (
            (now.setting, now.snapshot.layout) == (ahead.order.setting, then.layout)
            and (now.request.wants_only_loss or ahead.order.kept is None)
            and list(map(id, tensors)) == list(map(id, then.tensors))
            and [tensor._version for tensor in tensors] == plan.versions
            and all(map(closeness.are_identical, now.request.arguments.tensors, ahead.arguments.tensors))
            and (self._trusts_versions or checksums.of(tensors) == plan.checksums)
        )

    def _recipe(self, prepared: PreparedCall, verdict: messages.Verdict, order: messages.Forward) -> Recipe:
        recipe = prepared.recipe(verdict, [1], [order.seed])
        recipe.output_lengths = [[0] * len(verdict.output_dims)]
        return recipe

    def _check(
        self, prepared: PreparedCall, kind: CallKind, link: Link, order: messages.Forward
    ) -> tuple[Any, list[Tensor]]:
        """The notebook runs the forward too, with the helper's seed, and their outputs have to agree."""
        verdict = self._sharer.check(prepared, [], link)
        if verdict.written:
            raise Unshared("each micro-batch updates its buffers, so they have to run in turn")
        recipe = self._recipe(prepared, kind.widen(verdict), order)
        link.send(order, prepared.request.arguments.tensors)
        try:
            own = redoing.outputs_alone(recipe)
        finally:
            answer, outputs = link.receive(), link.take()
        if isinstance(answer, messages.Refusal):
            raise Unshared(answer.reason, answer.may_pass)
        tolerance = closeness.tolerance_for([*outputs, *recipe.trained]) / 10
        if own.layout != answer.layout or not all(
            map(closeness.are_close, own.tensors, outputs, itertools.repeat(tolerance))
        ):
            raise Unshared(messages.DIFFERS, may_pass=True)
        kind.output_code = own.code
        return answer, outputs

    def defer(self, call: RelayedCall, gradients: Sequence[Any], how: messages.Pass) -> bool:
        """Hands the backward pass to the helper, if its only effect is on the weights' `.grad`."""
        plan, is_plain = self._plan, not (how.held or how.keeps_graph or torch.is_grad_enabled())
        if (
            plan is None
            or not any(lane is call.lane for lane in plan.lanes)
            or not (self.is_in_own_backward and is_plain)
        ):
            return False
        if call.recipe.verdict.backward_runs_code and call.recipe.snapshot.watch.has_changed(
            call.recipe.snapshot.tensors
        ):
            return False
        with contextlib.suppress(Unshared), self._sharer.talking():
            self._hand_on(call.lane, call, gradients)
            call.lane.deferred.append((call, gradients))
            self._watch_gradients(call.recipe.trained)
            return True
        return False

    def _watch_gradients(self, weights: Sequence[Tensor]) -> None:
        """Code that reads or assigns a weight's `.grad` before the step's end first gets the helpers' part into it."""
        if isinstance(plain := Tensor.grad, OwnProperty):
            return
        watched_ids = set(map(id, weights))

        def complete_first(act: Callable[..., Any]) -> Callable[..., Any]:
            def access(*arguments: Any) -> Any:
                caller = sys._getframe(1).f_globals.get("__name__", "")
                is_ours = caller.startswith(_READ_NO_GRADIENTS) or exchanges.is_in_piece()
                if id(arguments[0]) in watched_ids and not is_ours:
                    self._misses += 1
                    self.end_step()
                return act(*arguments)

            return access

        watched = OwnProperty(
            complete_first(plain.__get__), complete_first(plain.__set__), complete_first(plain.__delete__)
        )
        self._watching.enter_context(guards.tensor_methods({"grad": watched}))

    def end_step(self) -> None:
        """Afterwards each weight's `.grad` has all the micro-batches so far."""
        plan, self._plan, self._batches, self._index = self._plan, None, (), None
        self._watching.close()
        if plan is None:
            return
        for lane in plan.lanes:
            try:
                with self._sharer.talking():
                    totals = self._collect(lane)
            except Unshared:
                for call, gradients in lane.deferred:
                    call.reports.redone("")
                    found = redoing.gradients_alone(call.recipe, gradients, messages.Pass([], False, False))
                    _accumulate(call.recipe.trained, found[len(call.recipe.inputs) :])
            else:
                _accumulate(lane.deferred[0][0].recipe.trained if lane.deferred else [], totals)
            lane.deferred.clear()

    def _collect(self, lane: _Lane) -> list[Any]:
        if lane.ahead is not None:
            lane.link.receive()
            lane.link.take()
        lane.link.send(messages.Collect())
        answer, totals = lane.link.receive(), lane.link.take()
        if isinstance(answer, messages.Refusal):
            raise Unshared(answer.reason)
        return totals


def _accumulate(weights: Sequence[Tensor], gradients: Sequence[Any]) -> None:
    for weight, gradient in zip(weights, gradients, strict=True):
        if gradient is not None and weight.requires_grad:
            weight.grad = gradient if weight.grad is None else weight.grad.add_(gradient)
