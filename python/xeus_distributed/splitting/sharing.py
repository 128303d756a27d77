"""Decides whether one call is shared, has it checked when that is due, and shares it."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..common import notices
from . import checkpoints, cuts, weighing
from .calls import Reports, SharedCall, in_step
from .crew import Crew, Job
from .errors import HelperLost, Strayed, Unshared, WithChildren
from .following import Followed, Kind
from .layouts import Parts
from .redoing import Recipe
from .state import generators, switches
from .state.snapshots import Patches, Snapshot
from .transport import memory, messages

TOO_SMALL = "its calls are too small to gain; a larger batch may gain, and split=always shares them anyway"
_FREE_CHECKS = 12
_CALLS_FOR_A_CHECK = 25


class _LacksNames(WithChildren):
    """Library code calls one of the model's methods, whose globals were not sent."""


class Request(NamedTuple):
    followed: Followed
    module: Any
    arguments: Parts
    size: int
    site: Any
    redone: Callable[[str], None]
    """Takes the reason if the call's backward pass has to do the call again alone."""


class _Prepared(NamedTuple):
    request: Request
    snapshot: Snapshot
    setting: messages.Setting
    device: torch.device
    pieces: int


class Sharer:
    """Starts the helpers at the first call that needs them. Once one is lost, every call runs whole."""

    def __init__(
        self, job: Job, is_always: bool, unpatched: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._job, self._is_always, self._unpatched = job, is_always, unpatched
        self._patches = Patches()
        self._plans: dict[int | None, int] = {}
        self._thread = threading.get_ident()
        self.crew: Crew | None = None
        self.why_alone = ""
        self.has_lost_helper = False
        self.steps = 0

    def close(self) -> None:
        if self.crew is not None and not self.why_alone:
            self.why_alone = "the cell had ended"
            self.crew.close()

    def lose(self, why: str) -> None:
        """An empty `why` is an interrupt, which needs no notice."""
        if self.crew is not None and not self.why_alone:
            self.why_alone = "a helper was lost" if why else "an interrupt had ended the helpers"
            self.crew.close()
            if why:
                self.has_lost_helper = True
                notices.say(f"a helper was lost at step {self.steps + 1}: {why}. The cell goes on without helpers")

    def share(self, request: Request) -> tuple[SharedCall, Parts]:
        """Raises `Unshared`, and then has changed nothing."""
        if self.why_alone:
            raise WithChildren(self.why_alone)
        prepared = self._prepare(request)
        kind = self._kind_of(prepared)
        kind.calls += 1
        if request.site in kind.whole_sites:
            raise WithChildren(kind.whole_sites[request.site])
        if kind.verdict is None and kind.calls < kind.check_at:
            raise (Unshared if kind.failures else WithChildren)(kind.reason)
        try:
            with in_step(self.lose):
                return self._check_and_share(prepared, kind)
        except _LacksNames:
            return self.share(request)
        except HelperLost as error:
            self.lose(str(error))
            raise WithChildren(self.why_alone) from None

    def _prepare(self, request: Request) -> _Prepared:
        followed, inputs = request.followed, request.arguments.tensors
        axes = [0, 1] if followed.axis is None else [followed.axis]
        rows = max(cuts.rows_in(inputs, axis) for axis in axes)
        if rows < 2:
            raise (WithChildren if rows else Unshared)(
                "its batch has one row" if rows else "it gets no tensor with rows"
            )
        # The parameters alone say enough for this, and a small model is never pickled.
        self._count_pieces(request, list(request.module.parameters()), rows)
        snapshot = followed.current_snapshot(request.module, request.arguments.code, self._patches)
        device, pieces = self._count_pieces(request, snapshot.tensors, rows) if len(snapshot.tensors) else (None, 1)
        if device is None:
            raise Unshared("its weights are not initialised yet", may_pass=True)
        if any(tensor.grad_fn is not None for tensor in snapshot.tensors):
            raise Unshared("it holds a tensor that is part of a graph; store such a tensor with .detach()")
        setting = messages.Setting(
            followed.serial,
            request.arguments.layout,
            [tensor.requires_grad for tensor in inputs],
            [tensor.requires_grad for tensor in snapshot.tensors],
            switches.read(),
            max(1, torch.get_num_threads() // pieces),
        )
        return _Prepared(request, snapshot, setting, device, pieces)

    def _count_pieces(self, request: Request, weights: list[Any], rows: int) -> tuple[torch.device, int]:
        inputs, weights = request.arguments.tensors, [weight for weight in weights if memory.is_ordinary(weight)]
        gpus = {memory.device_of(tensor) for tensor in (*weights, *inputs) if tensor.is_cuda}
        if len(gpus) > 1:
            raise WithChildren('it is spread over several GPUs already; load it onto one, as with device_map={"": 0}')
        device = gpus.pop() if gpus else torch.device("cpu")
        if self.crew is not None and device != self.crew.device:
            raise WithChildren(f"it is on {device}, and the helpers serve {self.crew.device}")
        if device.index not in self._plans:
            self._plans[device.index] = self._job.plan(device.index)[0]
        if not (helpers := self._plans[device.index]):
            raise WithChildren(
                "there is no other GPU"
                if device.type == "cuda"
                else "it is on the CPU; nprocs=2 shares it over two processes"
            )
        trained = sum(weight.nbytes for weight in weights if weight.requires_grad) if torch.is_grad_enabled() else 0
        if (
            device.type == "cuda"
            and any(weight.is_leaf and weight.grad is not None for weight in weights)
            and not _has_room(device, trained)
        ):
            raise WithChildren("its GPU has no room for a second set of gradients")
        most = min(helpers + 1, rows)
        if self._is_always:
            return device, most
        load = weighing.Load(
            sum(one.nbytes for one in inputs), sum(one.nbytes for one in weights), trained, device.type == "cuda"
        )
        if (pieces := weighing.best_pieces(request.followed.work_for(request.size), load, most)) == 1:
            request.followed.small_up_to[torch.is_grad_enabled()] = request.size
            raise WithChildren(TOO_SMALL)
        return device, pieces

    def _kind_of(self, prepared: _Prepared, known: Kind | None = None) -> Kind:
        request = prepared.request
        # A helper keeps the variables that it started with, and only a check can tell whether a change matters.
        under = prepared.setting.switches, hash(tuple(os.environb.items()))
        key = request.followed.key_of(prepared.snapshot, request.arguments, under, prepared.pieces)
        return request.followed.kind_for(key, waits=not self._is_always and request.followed.checks > 0, known=known)

    def _check_and_share(self, prepared: _Prepared, kind: Kind) -> tuple[SharedCall, Parts]:
        if kind.verdict is not None and kind.calls < kind.check_at:
            try:
                return self._forward(prepared, kind, kind.verdict, is_checked=False)
            except Strayed:
                # A refusal here is about this call alone, since no call that takes its path has been shared.
                return self._forward(prepared, kind, kind.widen(self._check(prepared)), is_checked=True)
        try:
            shared = self._forward(prepared, kind, verdict := kind.widen(self._check(prepared)), is_checked=True)
        except WithChildren:
            raise
        except Unshared as refusal:
            if kind.verdict is not None and refusal.reason == messages.NOT_FINITE:
                raise WithChildren(refusal.reason) from None
            if kind.unchecked_since is not None:
                first = kind.unchecked_since
                doubted = f"steps {first} to {max(self.steps, first)}" if self.steps else "its earlier results"
                notices.say(
                    f"`{prepared.request.followed.name}` has failed a later check, since {refusal.reason}. "
                    f"It runs whole now, and {doubted} may differ from the plain cell's"
                )
            kind.refuse(refusal)
            raise
        kind.unchecked_since = None
        kind.check_at = kind.calls * 4 if self._is_always else max(100, kind.calls * 8)
        if (followed := prepared.request.followed).axis is None:
            followed.axis = next(dim for dim in verdict.input_dims if dim is not None)
            self._kind_of(prepared, known=kind)
        return shared

    def _check(self, prepared: _Prepared) -> messages.Verdict:
        request, followed = prepared.request, prepared.request.followed
        if not self._is_always and followed.checks >= _FREE_CHECKS + followed.shared_calls // _CALLS_FOR_A_CHECK:
            raise Unshared("it or its inputs change in kind too often for checks to pay", may_pass=True)
        followed.checks += 1
        candidates = cuts.candidates(request.arguments.tensors, [0, 1] if followed.axis is None else [followed.axis])
        crew = self._started(prepared.device)
        crew.send_model(followed.serial, prepared.snapshot, [link := crew.links[0]])
        link.send(messages.Check(prepared.setting, candidates, prepared.pieces), request.arguments.tensors)
        if isinstance(answer := link.receive(), messages.Verdict):
            if followed.work is None or not followed.work.output_bytes:
                followed.note_work(answer.work, request.size)
            return answer
        if answer.reason.startswith(messages.LACKS_A_NAME) and not followed.follows_all_methods:
            followed.follows_all_methods, followed.snapshot = True, None
            raise _LacksNames(answer.reason)
        raise Unshared(answer.reason, answer.may_pass)

    def _started(self, device: torch.device) -> Crew:
        if self.crew is None:
            if threading.get_ident() != self._thread:
                raise WithChildren("its first call came inside a backward pass")
            self.crew = Crew(self._job, device)
            with self._unpatched():
                self.crew.start()
        return self.crew

    def _forward(
        self, prepared: _Prepared, kind: Kind, verdict: messages.Verdict, is_checked: bool
    ) -> tuple[SharedCall, Parts]:
        request, snapshot, crew = prepared.request, prepared.snapshot, self._started(prepared.device)
        if verdict.draws and checkpoints.may_run_again():
            raise Unshared("it draws inside a checkpoint; put the checkpoint inside its forward")
        if any(
            snapshot.tensors[index]._backward_hooks or snapshot.tensors[index]._post_accumulate_grad_hooks
            for index in verdict.unused
        ):
            raise Unshared("a weight that it does not use has a hook")
        recipe = _recipe_for(prepared, verdict)

        def redone(lasting_reason: str) -> None:
            if lasting_reason:
                kind.whole_sites[site] = lasting_reason
            else:
                kind.check_at = 0
            tell(lasting_reason or self.why_alone or "its backward pass took a path that no check had seen")

        site, tell = request.site, request.redone
        recipe.checksums = crew.send_model(request.followed.serial, snapshot, crew.links[: len(recipe.sizes) - 1])
        call = SharedCall(crew, recipe, prepared.setting, kind.guard, Reports(self.lose, redone))
        outputs = call.forward(kind.serial, is_checked)
        request.followed.shared_calls += 1
        kind.unchecked_since = kind.unchecked_since or self.steps + 1
        return call, outputs


def _recipe_for(prepared: _Prepared, verdict: messages.Verdict) -> Recipe:
    request, snapshot = prepared.request, prepared.snapshot
    trained = [tensor for tensor in snapshot.tensors if tensor.requires_grad] if torch.is_grad_enabled() else []
    # The user may overwrite a batch before its backward pass, wherever autograd has not saved it.
    inputs = [tensor.clone() if torch.is_grad_enabled() else tensor for tensor in request.arguments.tensors]
    sizes, origins = cuts.sizes_for(inputs, verdict.input_dims, prepared.pieces), list[Any]()
    if verdict.draws:
        states = generators.states(prepared.device)
        origins = [states, *(generators.seed_for(piece, states) for piece in range(1, len(sizes)))]
    written = [memory.bare(snapshot.tensors[index]).clone() for index in verdict.written]
    return Recipe(
        request.module, snapshot, prepared.setting.switches, verdict, request.arguments.layout, inputs, trained, sizes,
        prepared.device, origins, written, prepared.setting.weights_need_grad,
    )  # fmt: skip


def _has_room(device: torch.device, size: int) -> bool:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return cached >= size or cached + torch.cuda.mem_get_info(device)[0] >= size
