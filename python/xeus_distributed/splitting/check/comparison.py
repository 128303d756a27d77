"""Runs a call whole and in pieces, and compares its outputs, its gradients and all that it changed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import closeness, cuts, exchanges, weighing
from ..cuts import Dims
from ..errors import Unshared, describe
from ..guards import Guard, Site
from ..helper.replicas import ModelReplica
from ..transport import memory, messages
from . import outputs
from .draws import RunDraws
from .observer import Originals
from .probes import MIXES, Probes
from .runs import ObservedRun

_LARGE_GRADIENT = 2**24
_NOISE_FLOOR = 0.1
"""A gradient that is zero but for rounding is compared against this part of the mean gradient's norm."""


def check(replica: ModelReplica, order: messages.Check, inputs: list[Tensor]) -> messages.Verdict:
    """Raises `Unshared` with the reason of the likeliest candidate, if none passes."""
    originals = Originals(replica.tensors, inputs)
    try:
        with weighing.uncompiled():
            comparison = _Comparison(replica, order, inputs, originals)
            if not order.candidates:
                return comparison.verdict([None] * len(inputs), None)
            try:
                return comparison.first_to_pass()
            except Unshared:
                if not (sums := comparison.find_sums()):
                    raise
            del comparison
            return _Comparison(
                replica, order._replace(setting=order.setting._replace(sums=sums)), inputs, originals
            ).first_to_pass()
    finally:
        originals.take_back()


class _Comparison:
    """Runs a call whole, and then compares each candidate way to cut it with that run.

    Each piece gets the whole run's draws and BatchNorm statistics.
    """

    def __init__(
        self, replica: ModelReplica, order: messages.Check, inputs: list[Tensor], originals: Originals
    ) -> None:
        self._replica, self._order, self._inputs, self._originals = replica, order, inputs, originals
        self._paths = Guard().forward
        self._run_whole()
        if self._whole.effect is not None:
            self._run_whole()
        if self._whole.effect is not None:
            raise self._whole.effect

    def _run(
        self,
        inputs: Sequence[Tensor],
        exchange: exchanges.Exchange,
        draws: RunDraws,
        poison: Any = None,
        cut: Sequence[Tensor] = (),
    ) -> ObservedRun:
        return ObservedRun(
            self._replica,
            self._order.setting,
            self._originals,
            inputs,
            exchange,
            draws,
            poison,
            cut,
            paths=None if cut else self._paths,
        )

    def _run_whole(self) -> None:
        with weighing.Meter() as meter:
            whole = self._whole = self._run(self._inputs, exchanges.Exchange(), RunDraws())
        self._work = meter.reading()._replace(
            batch_norms=len(whole.exchange.log), output_bytes=sum(output.nbytes for output in whole.outputs)
        )
        if any(whole.need_grad) and not torch.is_grad_enabled():
            raise Unshared("it turns gradients on inside its forward")
        trained = self._replica.trained()
        self._tolerance = closeness.tolerance_for([*self._inputs, *whole.outputs, *trained])
        outputs.refuse_aliases(whole.share.outputs, [*self._inputs, *self._replica.tensors])
        leaves = {*map(memory.address_of, [*self._inputs, *trained]), *whole.observer.made}
        self._upstream = outputs.upstream_of(whole.share.outputs, leaves)
        self._after_forward = self._originals.written_now()
        # A backward pass that clips, or reacts to large gradients, does so at this scale. Half precision has no room.
        scale = _LARGE_GRADIENT if self._tolerance < closeness.OF_HALF_PRECISION else 1
        self._cotangents = [
            torch.randn_like(output) * (scale / math.sqrt(max(1, output.numel()))) if output.requires_grad else None
            for output in whole.share.outputs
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

    def first_to_pass(self) -> messages.Verdict:
        refusals = []
        for dims in self._order.candidates:
            try:
                return self._verdict_on(dims)
            except Unshared as refusal:
                refusals.append(refusal.with_traceback(None))
            except (torch.cuda.OutOfMemoryError, MemoryError, NameError):
                raise
            except Exception as error:
                # A wrong candidate can make the model fail in any way, and the next may still pass.
                refusals.append(Unshared(f"it fails on a part of the batch ({describe(error)})"))
            self._originals.take_back()
        raise refusals[0]

    def find_sums(self) -> frozenset[Site]:
        """The sums over rows behind the outputs that are one number, as in a loss that is written out by hand."""
        if not any(output.numel() == 1 for output in self._whole.outputs):
            return frozenset()
        cut = [tensor for tensor, dim in zip(self._inputs, self._order.candidates[0], strict=True) if dim is not None]
        run = ObservedRun(
            self._replica,
            self._order.setting,
            self._originals,
            self._inputs,
            exchanges.Exchange(),
            RunDraws(),
            None,
            cut,
            True,
        )
        run.end()
        return frozenset[Site]().union(*map(run.observer.lineage.sums_in, run.outputs))

    def _verdict_on(self, input_dims: Dims) -> messages.Verdict:
        whole = self._whole
        sizes = cuts.sizes_for(self._inputs, input_dims, self._order.pieces, self._order.packed_starts)
        output_dims, lengths = self._compare_pieces(input_dims, sizes)
        if all(dim is None for dim in output_dims):
            raise Unshared("none of its outputs has a row for each row of the batch")

        # Packed sequences are kept apart by a mask, which lets NaN through, and which is made from single positions.
        is_packed = self._order.packed_starts is not None

        def rerun(inputs: Sequence[Tensor], poison: Callable[[Tensor], None] | None) -> ObservedRun:
            self._originals.take_back()
            cut = [tensor for tensor, dim in zip(inputs, input_dims, strict=True) if dim is not None and not is_packed]
            return self._run(inputs, exchanges.Replay(whole.exchange.log), RunDraws(whole.draws.drawn), poison, cut)

        Probes(rerun, whole, self._after_forward, input_dims, output_dims, self._tolerance).run(
            sizes, lengths, not is_packed
        )
        return self.verdict(input_dims, output_dims)

    def verdict(self, input_dims: Dims, output_dims: Dims | None) -> messages.Verdict:
        whole, count = self._whole, len(self._whole.need_grad)
        trained = [index for index, tensor in enumerate(self._replica.tensors) if tensor.requires_grad]
        unused = [
            index
            for index, gradient in zip(trained, self._gradients[len(self._inputs) :], strict=True)
            if gradient is None
        ]
        return messages.Verdict(
            input_dims,
            [None] * count if output_dims is None else output_dims[:count],
            self._upstream,
            scalars=[index for index, output in enumerate(whole.outputs[:count]) if output.numel() == 1],
            sums=self._order.setting.sums,
            written=list(self._originals.take_back()),
            unused=unused,
            draws=whole.draws.has_drawn,
            backward_runs_code=whole.backward_runs_code,
            work=self._work,
            lines=self._paths.seen(),
        )

    def _compare_pieces(self, input_dims: Dims, sizes: list[int]) -> tuple[Dims, list[list[int]]]:
        whole, count = self._whole, len(self._inputs)
        output_dims: Dims = []
        starts, lengths, runs = [0] * len(whole.outputs), list[list[int]](), list[ObservedRun]()
        of_inputs: list[list[Any]] = []
        of_weights: list[Any] = [None] * (len(self._gradients) - count)
        ends = list(itertools.accumulate(sizes))
        for piece, size, end in zip(cuts.cut(self._inputs, input_dims, sizes), sizes, ends, strict=True):
            run = self._run(
                piece, exchanges.Replay(whole.exchange.log), RunDraws(whole.draws.drawn, end - size, end, ends[-1])
            )
            if (run.layout, run.need_grad, len(run.outputs)) != (whole.layout, whole.need_grad, len(whole.outputs)):
                raise Unshared("what it returns besides tensors depends on the batch")
            output_dims = output_dims or [_dim_of_rows(*pair) for pair in zip(whole.outputs, run.outputs, strict=True)]
            lengths.append(self._compare_outputs(run, output_dims, starts))
            cotangents = [
                _own_part(*facts, is_first=not runs)
                for facts in zip(self._cotangents, output_dims, starts, lengths[-1], strict=False)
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
        self._compare_gradients([*joined, *of_weights], input_dims, output_dims)
        return output_dims, lengths

    def _compare_gradients(self, of_pieces: list[Any], input_dims: Dims, output_dims: Dims) -> None:
        # A ReLU's input near zero may round to the other side, which a gradient feels more than an output does.
        tolerance, floors = min(0.3, 10 * self._tolerance), [self._least_norm] * len(of_pieces)
        if self._whole.backward_runs_code:
            # Such code may have made a gradient small, by clipping it, so its size does not show that it is noise.
            roundings = self._roundings_of_gradients(input_dims, output_dims)
            floors = [min(self._least_norm, 10 * rounding / tolerance) for rounding in roundings]
        for expected, found, floor in zip(self._gradients, of_pieces, floors, strict=True):
            if not closeness.are_close(expected, found, tolerance, floor):
                raise Unshared("its gradients on parts of the batch do not add up to the whole batch's")

    def _roundings_of_gradients(self, input_dims: Dims, output_dims: Dims) -> list[float]:
        """Measures each gradient's rounding error, by a second pass at a slightly different scale.

        That pass also follows the rows, and refuses a backward pass that computes a norm over all of them.
        """
        factor = 1 + self._tolerance / 8
        cotangents = [None if cotangent is None else cotangent * factor for cotangent in self._cotangents]
        pairs = (*zip(self._inputs, input_dims, strict=True), *zip(cotangents, output_dims, strict=False))
        cut = [tensor for tensor, dim in pairs if tensor is not None and dim is not None]
        is_packed = self._order.packed_starts is not None
        run = self._run(
            self._inputs, exchanges.Exchange(), RunDraws(self._whole.draws.drawn), None, [] if is_packed else cut
        )
        gradients = run.backward(cotangents)
        run.end()
        if any(
            gradient is not None and gradient.numel() > 1 and run.observer.lineage.is_pooled(gradient)
            for gradient in gradients
        ):
            raise Unshared("its backward pass computes a value of the whole batch, such as a norm")
        return [
            0.0 if first is None or second is None else closeness.norm_of(second / factor - first)
            for first, second in zip(self._gradients, gradients, strict=True)
        ]

    def _compare_outputs(self, run: ObservedRun, dims: Dims, starts: list[int]) -> list[int]:
        if any(own.dim() != of_whole.dim() for own, of_whole in zip(run.outputs, self._whole.outputs, strict=True)):
            raise Unshared("the shapes of its outputs depend on which rows it gets")
        lengths = cuts.lengths_of(run.outputs, dims)
        for own, of_whole, dim, start, length in zip(
            run.outputs, self._whole.outputs, dims, starts, lengths, strict=True
        ):
            if dim is None and not closeness.are_close(of_whole, own, self._tolerance):
                raise Unshared(
                    "it returns a value of the whole batch, such as a mean; compute that outside the forward"
                )
            if dim is not None and not closeness.are_close(of_whole.narrow(dim, start, length), own, self._tolerance):
                raise Unshared(MIXES)
        return lengths

    def _compare_effects(self, run: ObservedRun) -> None:
        if run.effect is not None:
            raise run.effect
        for index, value in run.end().items():
            expected = self._written.get(index, self._replica.tensors[index])
            if not closeness.are_close(expected, value, self._tolerance):
                raise Unshared("it writes what it has seen of the batch into its own tensors")

    def _compare_counts(self, runs: list[ObservedRun]) -> None:
        """A BatchNorm or loss over something that every piece has would count it several times."""
        counts = [[float(part[0, 0]) for part in run.exchange.log] for run in (self._whole, *runs)]
        if len(set(map(len, counts))) > 1 or not all(
            math.isclose(whole, sum(pieces), rel_tol=1e-6) for whole, *pieces in zip(*counts, strict=True)
        ):
            raise Unshared("it has a BatchNorm or a loss that is not over the batch's rows")


def _dim_of_rows(whole: Tensor, piece: Tensor) -> int | None:
    differing = [dim for dim, sizes in enumerate(zip(whole.shape, piece.shape, strict=False)) if sizes[0] != sizes[1]]
    if len(differing) > 1:
        raise Unshared("it returns a value for each pair of rows")
    return differing[0] if differing else None


def _own_part(gradient: Tensor | None, dim: int | None, start: int, length: int, is_first: bool) -> Tensor | None:
    if gradient is None or dim is None:
        return gradient if gradient is None or is_first else torch.zeros_like(gradient)
    return gradient.narrow(dim, start, length)
