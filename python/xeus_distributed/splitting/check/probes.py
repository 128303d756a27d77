"""Tests exactly that a call's rows are independent, by changing some and looking at the others."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import closeness
from ..cuts import Dims
from ..errors import Unshared
from .runs import ObservedRun

MIXES = "its rows depend on each other"
_POOLS = "it computes a value of the whole batch, such as a mean or a maximum"
Rerun = Callable[[Sequence[Tensor], Callable[[Tensor], None] | None], ObservedRun]
"""Runs the whole batch again, with the first run's draws and statistics, on other inputs and with a poison."""


class Probes:
    """Runs the batch again with some rows replaced, by other rows and by NaN, and requires that the rest stay equal.

    A comparison with a tolerance would miss weak mixing. Other rows miss mixing behind a zero, which NaN shows.
    """

    def __init__(
        self,
        rerun: Rerun,
        whole: ObservedRun,
        written: dict[int, Tensor],
        input_dims: Dims,
        output_dims: Dims,
        tolerance: float,
    ) -> None:
        self._rerun, self._whole, self._written, self._tolerance = rerun, whole, written, tolerance
        self._inputs = [tensor.detach() for tensor in whole.share.inputs]
        self._input_dims, self._output_dims = input_dims, output_dims

    def run(self, sizes: list[int], output_lengths: list[list[int]], uses_nan: bool) -> None:
        """Changes the first piece and then the last, since mixing may go in only one direction."""
        all_nan, has_run = [], False
        probes = [self._with_other_rows, self._with_nan] if uses_nan else [self._with_other_rows]
        for is_first in (True, False):
            side = 0 if is_first else -1
            start = 0 if is_first else sum(sizes[:-1])
            for probe in probes:
                try:
                    run = probe(start, sizes[side])
                except (Unshared, torch.cuda.OutOfMemoryError, MemoryError):
                    raise
                except Exception:
                    # A model may refuse NaN, or lengths that are no longer sorted.
                    continue
                has_run = True
                self._compare(run, is_first, output_lengths[side])
                if probe == self._with_nan:
                    all_nan.append(run.observer.all_nan)
        if not has_run:
            raise Unshared("it refuses every batch that would show whether its rows are independent")
        # A value that either end of the batch spoils is of the whole batch, even if no output depends on it yet.
        if len(all_nan) == 2 and all_nan[0] & all_nan[1]:
            raise Unshared(_POOLS)

    def _with_other_rows(self, start: int, count: int) -> ObservedRun:
        """Copies of a row from elsewhere in the batch are valid input, which made-up numbers may not be."""
        inputs = [tensor.clone() for tensor in self._inputs]
        for tensor, dim in zip(inputs, self._input_dims, strict=True):
            if dim is not None:
                tensor.narrow(dim, start, count).copy_(tensor.narrow(dim, 0 if start else -1, 1).clone())
        return self._rerun(inputs, None)

    def _with_nan(self, start: int, count: int) -> ObservedRun:
        inputs, tokens = [tensor.clone() for tensor in self._inputs], {}
        for tensor, dim in zip(inputs, self._input_dims, strict=True):
            if dim is not None and tensor.is_floating_point():
                tensor.narrow(dim, start, count).fill_(math.nan)
            elif dim is not None:
                tokens[tensor.shape] = dim

        def poison(embedded: Tensor) -> None:
            if (dim := tokens.pop(embedded.shape[:-1], None)) is not None:
                embedded.narrow(dim, start, count).fill_(math.nan)

        return self._rerun(inputs, poison)

    def _compare(self, run: ObservedRun, is_first: bool, changed_lengths: list[int]) -> None:
        if any(map(run.observer.lineage.is_pooled, run.outputs)):
            raise Unshared(_POOLS)
        written = run.end()
        if (run.layout, len(run.outputs)) != (self._whole.layout, len(self._whole.outputs)):
            raise Unshared(MIXES)
        pairs = [(self._written.get(index), value) for index, value in written.items() if index in self._written]
        for before, now, dim, length in zip(
            self._whole.outputs, run.outputs, self._output_dims, changed_lengths, strict=True
        ):
            if dim is not None:
                kept = before.shape[dim] - length
                if now.dim() != before.dim() or now.shape[dim] < kept:
                    raise Unshared(MIXES)
                before, now = (
                    output.narrow(dim, output.shape[dim] - kept if is_first else 0, kept) for output in (before, now)
                )
            pairs.append((before, now))
        # Other operators round in another way, as when a mask or an expert's number of tokens has changed.
        is_exact = run.observer.operators == self._whole.observer.operators[: len(run.observer.operators)]
        for before, now in pairs:
            assert before is not None
            if not (
                closeness.are_identical(before, now) if is_exact else closeness.are_close(before, now, self._tolerance)
            ):
                raise Unshared(MIXES)
