"""Has a call checked when that is due, and shares its rows out."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..common import notices
from . import checkpoints, cuts, shares
from .calls import Reports, SharedCall, in_step
from .crew import Crew, Job
from .errors import HelperLost, Strayed, Unshared, WithChildren
from .following import CallKind
from .layouts import Parts
from .preparing import CallRequest, PreparedCall, Preparer
from .state import generators
from .transport import messages
from .transport.link import Link
from .weighing import Work

_FREE_CHECKS = 12
_CALLS_FOR_A_CHECK = 25


class _LacksNames(WithChildren):
    """Library code calls one of the model's methods, whose globals were not sent."""


class Sharer:
    """Has a call checked when that is due, and shares its rows out.

    It starts the helpers at the first call that needs them. Once one is lost, every call runs whole.
    """

    def __init__(
        self, job: Job, is_always: bool, unpatched: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._job, self.is_always, self._unpatched = job, is_always, unpatched
        self.preparer = Preparer(job, is_always)
        self._thread = threading.get_ident()
        self.crew: Crew | None = None
        self.why_alone = ""
        self.has_lost_helper = False
        self.steps = 0
        self.is_relaying: Callable[[], bool] = lambda: False

    def close(self) -> None:
        if self.crew is not None and not self.why_alone:
            self.why_alone = "the cell had ended"
            self.crew.close()

    def describe_crew(self) -> str:
        return f"{self.is_always} {len(self.crew.pids) if self.crew else 0} {self.why_alone}"

    def lose(self, why: str) -> None:
        """An empty `why` is an interrupt, which needs no notice."""
        if self.crew is not None and not self.why_alone:
            self.why_alone = "a helper was lost" if why else "an interrupt had ended the helpers"
            with contextlib.closing(self.crew):
                if why:
                    why = self.crew.explain(why)
            if why:
                self.has_lost_helper = True
                notices.say(
                    f"a helper was lost at step {self.steps + 1}: {why}. The cell goes on without helpers; "
                    "%distributed logs shows their output afterwards"
                )

    @contextlib.contextmanager
    def talking(self) -> Iterator[None]:
        """For any use of the helpers. Their loss becomes a refusal."""
        if self.why_alone:
            raise WithChildren(self.why_alone)
        try:
            with in_step(self.lose):
                yield
        except HelperLost as error:
            self.lose(str(error))
            raise WithChildren(self.why_alone) from None

    def started(self, device: torch.device) -> Crew:
        if self.crew is None:
            if threading.get_ident() != self._thread:
                raise WithChildren("its first call came inside a backward pass")
            self.crew, self.preparer.served = Crew(self._job, device), device
            with self._unpatched():
                self.crew.start()
        return self.crew

    def share(self, request: CallRequest, work: Work | None = None) -> tuple[SharedCall, Parts]:
        """If it raises `Unshared`, it has changed nothing. `work` is for a call that only tries a larger one out."""
        if self.why_alone:
            raise WithChildren(self.why_alone)
        if self.is_relaying():
            raise WithChildren("the helpers were busy with micro-batches")
        if (rows := request.rows()) < 2:
            raise WithChildren("its batch has one row") if rows else Unshared("it gets no tensor with rows")
        prepared = self.preparer.prepare(request, rows, work)
        is_urgent = self.is_always or work is not None or request.pieces is not None
        kind = prepared.kind(waits=not is_urgent and request.followed.checks > 0)
        kind.calls += 1
        if request.site in kind.whole_sites:
            raise WithChildren(kind.whole_sites[request.site])
        if kind.verdict is None and kind.calls < kind.check_at:
            raise (Unshared if kind.failures else WithChildren)(kind.reason)
        try:
            with self.talking():
                return self._check_and_share(prepared, kind)
        except _LacksNames:
            return self.share(request, work)

    def share_unchecked(
        self, request: CallRequest, work: Work, input_dims: cuts.Dims, output_dims: cuts.Dims
    ) -> tuple[SharedCall, Parts]:
        """For a call without gradients whose rows an adapter knows to be independent."""
        prepared = self.preparer.prepare(request, request.rows(), work)
        verdict = messages.Verdict(input_dims, output_dims, [[] for _ in output_dims], draws=True)
        with self.talking():
            return self._forward(prepared, None, verdict, is_checked=False)

    def _check_and_share(self, prepared: PreparedCall, kind: CallKind) -> tuple[SharedCall, Parts]:
        request, followed = prepared.request, prepared.request.followed

        def check_and_forward() -> tuple[SharedCall, Parts]:
            candidates = cuts.candidates(request.arguments.tensors, request.axes())
            return self._forward(prepared, kind, kind.widen(self.check(prepared, candidates)), is_checked=True)

        if kind.verdict is not None and kind.calls < kind.check_at:
            with contextlib.suppress(Strayed):
                return self._forward(prepared, kind, kind.verdict, is_checked=False)
            # A refusal here is about this call alone, since no call that takes its path has been shared.
            return check_and_forward()
        with self.judging(prepared, kind):
            call, outputs = check_and_forward()
        if followed.axis is None and request.packed_starts is None:
            followed.axis = next(dim for dim in call.recipe.verdict.input_dims if dim is not None)
            prepared.kind(waits=False, known=kind)
        return call, outputs

    @contextlib.contextmanager
    def judging(self, prepared: PreparedCall, kind: CallKind) -> Iterator[None]:
        """For a check that is due, whose outcome holds for the whole kind of call."""
        try:
            yield
        except WithChildren:
            raise
        except Unshared as refusal:
            if kind.verdict is not None and refusal.reason == messages.NOT_FINITE:
                raise WithChildren(refusal.reason) from None
            if (first := kind.unchecked_since) is not None:
                doubted = f"steps {first} to {max(self.steps, first)}" if self.steps else "its earlier results"
                notices.say(
                    f"`{prepared.request.followed.name}` has failed a later check, since {refusal.reason}. "
                    f"It runs whole now, and {doubted} may differ from the plain cell's"
                )
            kind.refuse(refusal)
            raise
        kind.unchecked_since = None
        kind.check_at = kind.calls * 4 if self.is_always else max(100, kind.calls * 8)

    def check(self, prepared: PreparedCall, candidates: list[cuts.Dims], link: Link | None = None) -> messages.Verdict:
        """Without candidates, it checks only that a helper can run the whole call with no effect on the notebook."""
        request, followed = prepared.request, prepared.request.followed
        crew = self.started(prepared.device)
        free_checks = _FREE_CHECKS * (1 if link is None else len(crew.links))
        if not self.is_always and followed.checks >= free_checks + followed.shared_calls // _CALLS_FOR_A_CHECK:
            raise Unshared("it or its inputs change in kind too often for checks to pay", may_pass=True)
        followed.checks += 1
        crew.send_model(followed.serial, prepared.snapshot, [link := link or crew.links[0]])
        order = messages.Check(prepared.setting, candidates, prepared.pieces, request.packed_starts)
        link.send(order, request.arguments.tensors)
        if isinstance(answer := link.receive(), messages.Verdict):
            if followed.work is None or not followed.work.output_bytes:
                followed.note_work(answer.work, request.size)
            return answer
        if answer.reason.startswith(messages.LACKS_A_NAME) and not followed.follows_all_methods:
            followed.follows_all_methods, followed.snapshot = True, None
            raise _LacksNames(answer.reason)
        raise Unshared(answer.reason, answer.may_pass)

    def _forward(
        self, prepared: PreparedCall, kind: CallKind | None, verdict: messages.Verdict, is_checked: bool
    ) -> tuple[SharedCall, Parts]:
        request, snapshot, crew = prepared.request, prepared.snapshot, self.started(prepared.device)
        if verdict.draws and checkpoints.may_run_again():
            raise Unshared("it draws inside a checkpoint; put the checkpoint inside its forward")
        if any(shares.has_hooks(snapshot.tensors[index]) for index in verdict.unused):
            raise Unshared("a weight that it does not use has a hook")
        sizes = cuts.sizes_for(request.arguments.tensors, verdict.input_dims, prepared.pieces, request.packed_starts)
        origins: list[Any] = []
        if verdict.draws:
            states = generators.states(prepared.device)
            origins = [states, *(generators.seed_for(piece, states) for piece in range(1, len(sizes)))]
        # A checked call compares all its outputs with a helper's.
        is_cut_down = request.wants_only_loss and not is_checked
        recipe = prepared.recipe(verdict.for_scalars() if is_cut_down else verdict, sizes, origins)
        recipe.checksums = crew.send_model(request.followed.serial, snapshot, crew.links[: len(sizes) - 1])
        guard, serial = (None, None) if kind is None else (kind.guard, kind.serial)
        call = SharedCall(
            crew, recipe, prepared.setting._replace(sums=verdict.sums), guard, self.reports_for(request, kind)
        )
        outputs = call.forward(serial, is_checked)
        request.followed.shared_calls += 1
        if kind is not None:
            kind.unchecked_since = kind.unchecked_since or self.steps + 1
        return call, outputs

    def reports_for(self, request: CallRequest, kind: CallKind | None) -> Reports:
        site, tell_gate = request.site, request.redone

        def redone(lasting_reason: str) -> None:
            if kind is not None and lasting_reason:
                kind.whole_sites[site] = lasting_reason
            elif kind is not None:
                kind.check_at = 0
            tell_gate(lasting_reason or self.why_alone or "its backward pass took a path that no check had seen")

        return Reports(self.lose, self.is_relaying, redone)
