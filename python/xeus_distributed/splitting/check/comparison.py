"""Runs a call whole and in pieces, and compares its outputs, its gradients and all that it changed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import batch_norm, closeness, cuts, weighing
from ..cuts import Dims
from ..errors import Unshared, describe
from ..helper.replicas import Replica
from ..transport import memory, messages
from .draws import Draws
from .observer import Originals, memory_of
from .probes import MIXES, Probes
from .runs import Run

_NOISE_FLOOR = 0.1
"""A gradient is compared against at least this part of the mean gradient's norm."""


def check(replica: Replica, order: messages.Check, inputs: list[Tensor]) -> messages.Verdict:
    """Raises `Unshared` with the reason of the likeliest candidate, if none passes."""
    originals = Originals(replica.tensors, inputs)
    try:
        with weighing.uncompiled():
            comparison, reasons = _Comparison(replica, order, inputs, originals), []
            for dims in order.candidates:
                try:
                    return comparison.verdict_on(dims)
                except Unshared as refusal:
                    reasons.append(refusal.with_traceback(None))
                except (torch.cuda.OutOfMemoryError, MemoryError, NameError):
                    raise
                except Exception as error:
                    reasons.append(Unshared(f"it fails on a part of the batch ({describe(error)})"))
                originals.take_back()
            raise reasons[0]
    finally:
        originals.take_back()


class _Comparison:
    """The whole run is made once. Each piece gets its draws and its BatchNorm statistics."""

    def __init__(self, replica: Replica, order: messages.Check, inputs: list[Tensor], originals: Originals) -> None:
        self._replica, self._order, self._inputs, self._originals = replica, order, inputs, originals
        self._run_whole()
        # A library gives some warnings only once.
        if self._whole.has_printed:
            self._run_whole()
        if self._whole.has_printed:
            raise Unshared("its forward prints or displays something; do that outside the forward", may_pass=True)
        self._tolerance = closeness.tolerance_for([*inputs, *self._whole.outputs, *replica.trained()])

    def _run(self, inputs: Sequence[Tensor], exchange: batch_norm.Exchange, draws: Draws, poison: Any = None) -> Run:
        return Run(self._replica, self._order.setting, self._originals, inputs, exchange, draws, poison)

    def _run_whole(self) -> None:
        with weighing.Meter() as meter:
            whole = self._whole = self._run(self._inputs, batch_norm.Exchange(), Draws())
        self._work = meter.reading()._replace(
            batch_norms=len(whole.exchange.log), output_bytes=sum(output.nbytes for output in whole.outputs)
        )
        if any(whole.need_grad) and not torch.is_grad_enabled():
            raise Unshared("it turns gradients on inside its forward")
        self._upstream = _upstream_of(whole, self._replica.trained())
        self._after_forward = self._originals.written_now()
        self._cotangents = [
            torch.randn_like(output) / math.sqrt(max(1, output.numel())) if needs else None
            for output, needs in zip(whole.outputs, whole.need_grad, strict=True)
        ]
        self._gradients = whole.backward(self._cotangents)
        self._written = whole.end()
        given = [gradient for gradient in self._gradients if gradient is not None]
        if not all(map(memory.is_ordinary, given)):
            raise Unshared("it has sparse gradients")
        norms = [closeness.norm_of(gradient) for gradient in given]
        if not all(map(math.isfinite, norms)) or any(bool(output.isnan().any()) for output in whole.outputs):
            raise Unshared(messages.NOT_FINITE, may_pass=True)
        self._least_norm = _NOISE_FLOOR * sum(norms) / max(1, len(norms))

    def verdict_on(self, input_dims: Dims) -> messages.Verdict:
        whole, sizes = self._whole, cuts.sizes_for(self._inputs, input_dims, self._order.pieces)
        output_dims, lengths = self._compare_pieces(input_dims, sizes)
        if all(dim is None for dim in output_dims):
            raise Unshared("none of its outputs has a row for each row of the batch")

        def rerun(inputs: Sequence[Tensor], poison: Callable[[Tensor], None] | None) -> Run:
            self._originals.take_back()
            return self._run(inputs, batch_norm.Replay(whole.exchange.log), Draws(whole.draws.drawn), poison)

        Probes(rerun, whole, self._after_forward, input_dims, output_dims, self._tolerance).run(sizes, lengths)
        trained = [index for index, tensor in enumerate(self._replica.tensors) if tensor.requires_grad]
        unused = [
            index for index, one in zip(trained, self._gradients[len(self._inputs) :], strict=True) if one is None
        ]
        written = list(self._originals.take_back())
        return messages.Verdict(
            input_dims, output_dims, self._upstream, written, unused, whole.draws.has_drawn, self._work
        )

    def _compare_pieces(self, input_dims: Dims, sizes: list[int]) -> tuple[Dims, list[list[int]]]:
        whole, count = self._whole, len(self._inputs)
        output_dims: Dims = []
        starts, lengths, runs = [0] * len(whole.outputs), list[list[int]](), list[Run]()
        of_inputs: list[list[Any]] = []
        of_weights: list[Any] = [None] * (len(self._gradients) - count)
        ends = list(itertools.accumulate(sizes))
        for piece, size, end in zip(cuts.cut(self._inputs, input_dims, sizes), sizes, ends, strict=True):
            run = self._run(
                piece, batch_norm.Replay(whole.exchange.log), Draws(whole.draws.drawn, end - size, end, ends[-1])
            )
            if (run.layout, run.need_grad) != (whole.layout, whole.need_grad):
                raise Unshared("what it returns besides tensors depends on the batch")
            output_dims = output_dims or [_dim_of_rows(*pair) for pair in zip(whole.outputs, run.outputs, strict=True)]
            lengths.append(self._compare_outputs(run, output_dims, starts))
            cotangents = [
                None
                if one is None or (dim is None and runs)
                else one
                if dim is None
                else one.narrow(dim, start, length)
                for one, dim, start, length in zip(self._cotangents, output_dims, starts, lengths[-1], strict=True)
            ]
            gradients = run.backward(cotangents)
            of_inputs.append(gradients[:count])
            of_weights = [
                cuts.join_gradients(pair, None, ()) for pair in zip(of_weights, gradients[count:], strict=True)
            ]
            self._compare_effects(run)
            starts = [start + length for start, length in zip(starts, lengths[-1], strict=True)]
            runs.append(run)
        if starts != cuts.lengths_of(whole.outputs, output_dims):
            raise Unshared(MIXES)
        self._compare_counts(runs)
        joined = [
            cuts.join_gradients(parts, dim, sizes)
            for parts, dim in zip(zip(*of_inputs, strict=True), input_dims, strict=True)
        ]
        for expected, found in zip(self._gradients, [*joined, *of_weights], strict=True):
            # A ReLU's input near zero may round to the other side, which a gradient feels more than an output does.
            if not closeness.are_close(expected, found, min(0.3, 10 * self._tolerance), self._least_norm):
                raise Unshared("its gradients on parts of the batch do not add up to the whole batch's")
        return output_dims, lengths

    def _compare_outputs(self, run: Run, dims: Dims, starts: list[int]) -> list[int]:
        if any(own.dim() != of_whole.dim() for own, of_whole in zip(run.outputs, self._whole.outputs, strict=True)):
            raise Unshared("the shapes of its outputs depend on which rows it gets")
        lengths = cuts.lengths_of(run.outputs, dims)
        for own, of_whole, dim, start, length in zip(
            run.outputs, self._whole.outputs, dims, starts, lengths, strict=True
        ):
            if dim is None and not closeness.are_close(of_whole, own, self._tolerance):
                raise Unshared(
                    "it returns a value of the whole batch, such as a loss; compute that outside the forward"
                )
            if dim is not None and not closeness.are_close(of_whole.narrow(dim, start, length), own, self._tolerance):
                raise Unshared(MIXES)
        return lengths

    def _compare_effects(self, run: Run) -> None:
        if run.has_printed:
            raise Unshared("its forward prints or displays something; do that outside the forward", may_pass=True)
        for index, value in run.end().items():
            expected = self._written.get(index, self._replica.tensors[index])
            if not closeness.are_close(expected, value, self._tolerance):
                raise Unshared("it writes what it has seen of the batch into its own tensors")

    def _compare_counts(self, runs: list[Run]) -> None:
        """A BatchNorm over something that every piece has, and not over the rows, would count it several times."""
        counts = [[float(part[0, 0]) for part in run.exchange.log] for run in (self._whole, *runs)]
        if len(set(map(len, counts))) > 1 or not all(
            math.isclose(whole, sum(pieces), rel_tol=1e-6) for whole, *pieces in zip(*counts, strict=True)
        ):
            raise Unshared("it has a BatchNorm that is not over the batch's rows")


def _dim_of_rows(whole: Tensor, piece: Tensor) -> int | None:
    differing = [dim for dim, sizes in enumerate(zip(whole.shape, piece.shape, strict=False)) if sizes[0] != sizes[1]]
    if len(differing) > 1:
        raise Unshared("it returns a value for each pair of rows")
    return differing[0] if differing else None


def _upstream_of(run: Run, trained: list[Tensor]) -> list[list[int]]:
    """For each output, the nearest other outputs that its gradient flows through."""
    outputs, found = run.share.outputs, list[list[int]]()
    by_edge = {(output.grad_fn, output.output_nr): index for index, output in enumerate(outputs) if output.grad_fn}
    known = {*map(memory_of, [*run.share.inputs, *trained]), *run.observer.made}
    for output in outputs:
        pending, seen, upstream = [output.grad_fn] if output.grad_fn else [], set(), set()
        while pending:
            node = pending.pop()
            if hasattr(node, "variable") and memory_of(node.variable) not in known:
                raise Unshared("it trains a tensor that neither it nor its globals hold")
            for edge in node.next_functions:
                if edge in by_edge:
                    upstream.add(by_edge[edge])
                elif edge[0] is not None and edge[0] not in seen:
                    seen.add(edge[0])
                    pending.append(edge[0])
        found.append(sorted(upstream))
    return found
