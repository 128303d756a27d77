"""What the notebook and a helper tell each other. A docstring names the tensors that follow the message."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..cuts import Dims
from ..guards import Reads, Site
from ..layouts import Layout
from ..state.switches import Switches
from ..weighing import Work

NOT_FINITE = "its outputs or gradients were not finite, so they could not be compared"
DIFFERS = "it does something else in the notebook than in a helper, led by state that cannot be sent"
LACKS_A_NAME = "a helper lacks one of the notebook's variables"


class Connect(NamedTuple):
    """The first order. With a `file`, the two meet there for NCCL."""

    device: torch.device
    file: str


class Forget(NamedTuple):
    tensors: list[int]
    models: list[int]
    calls: list[int]


class Weights(NamedTuple):
    """The new values. A tensor whose memory the notebook has replaced gets new memory here too."""

    keys: list[int]
    are_replaced: list[bool]


class Model(NamedTuple):
    model: int
    layout: Layout
    keys: list[int]


class Setting(NamedTuple):
    """What a call of a model runs under, and its arguments without their tensors."""

    model: int
    arguments: Layout
    inputs_need_grad: list[bool]
    weights_need_grad: list[bool]
    switches: Switches
    threads: int
    sums: frozenset[Site] = frozenset()


class Check(NamedTuple):
    """The whole batch. Each candidate is a way to cut it, and with none it is checked only whole."""

    setting: Setting
    candidates: list[Dims]
    pieces: int
    packed_starts: list[int] | None


class Verdict(NamedTuple):
    """The answer to a `Check` that has passed. Weights are named by their positions in the model's list."""

    input_dims: Dims
    output_dims: Dims
    upstream: list[list[int]]
    """For each output, the other outputs that it was computed from."""
    scalars: Sequence[int] = ()
    """The outputs that are one number."""
    sums: frozenset[Site] = frozenset()
    """The places in the code where a sum or a mean over the rows goes into a scalar output."""
    written: Sequence[int] = ()
    unused: Sequence[int] = ()
    """The trainable weights that got no gradient."""
    draws: bool = False
    backward_runs_code: bool = False
    """Whether the backward pass runs hooks, custom functions or a checkpoint's forward."""
    work: Work = Work()
    lines: set[int] | None = None
    """The lines that the check ran. The notebook may take others, led by a context variable or a library's state."""
    kept: Sequence[int] | None = None
    """If set, all other outputs are left empty."""

    def for_scalars(self) -> Verdict:
        """For a caller that reads only the loss, so that no logits have to be joined."""
        return self._replace(
            output_dims=[None] * len(self.output_dims), upstream=[[] for _ in self.upstream], kept=self.scalars
        )


class Forward(NamedTuple):
    """The helper's piece of the batch. An `audit` also has the notebook's piece, and then the generators' states."""

    setting: Setting
    call: int
    kind: int | None
    """Names the guard that the share runs under, if any."""
    learns: bool = False
    seed: int | None = None
    written: Sequence[int] = ()
    audit: bool = False
    kept: Sequence[int] | None = None
    is_whole: bool = False


class HandOn(NamedTuple):
    """The inputs of the `forward`, which alone is answered, and then the gradients of the other call's outputs."""

    backward: int | None
    forward: Forward | None


class Collect(NamedTuple):
    """Asks for the weights' gradients from all backward passes that were handed on, and ends their step."""


class Outputs(NamedTuple):
    """The outputs, the values of the written weights, and after an audit the outputs for the notebook's piece."""

    layout: Layout
    need_grad: list[bool]
    reads: Reads


class Pass(NamedTuple):
    """One backward pass through a call. What flows into a `held` output from a later output stops there."""

    held: list[int]
    gives_held: bool
    """Whether the result is what was stopped, and not the gradients of the inputs and weights."""
    keeps_graph: bool


class Backward(NamedTuple):
    """The gradients of the helper's outputs."""

    call: int
    how: Pass
    learns: bool
    weights_need_grad: list[bool]


class Gradients(NamedTuple):
    """The result of a `Pass`, or of `Collect`."""


class Statistics(NamedTuple):
    """From a helper, its part of an exchange. From the notebook, all parts, or none to end the call."""


class Refusal(NamedTuple):
    reason: str
    may_pass: bool
    has_strayed: bool = False
