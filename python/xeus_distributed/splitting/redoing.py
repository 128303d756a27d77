"""Does a shared call again in the notebook alone: after a helper's loss, and for gradients of gradients."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import closeness, cuts, exchanges, shares
from .errors import Strayed, Unshared, describe
from .guards import Guard
from .layouts import Layout, Parts
from .state import checksums, generators, switches
from .state.snapshots import Snapshot
from .transport import memory
from .transport.messages import DIFFERS, Pass, Verdict

Compute = Callable[[Sequence[Any]], list[Any]]


@dataclasses.dataclass
class Recipe:
    """All that decided a shared call's result. It is kept until the call's backward pass has ended."""

    module: Any
    snapshot: Snapshot
    switches: switches.Switches
    verdict: Verdict
    arguments: Layout
    inputs: list[Tensor]
    trained: list[Tensor]
    sizes: list[int]
    device: torch.device
    origins: list[Any]
    """For each piece, the seed or the states that its generators started from. Empty for a call that does not draw."""
    written_before: list[Tensor]
    weights_need_grad: list[bool]
    checksums: list[int] = dataclasses.field(default_factory=list)
    statistics: list[Tensor] = dataclasses.field(default_factory=list)
    output_lengths: list[list[int]] = dataclasses.field(default_factory=list)

    def written(self) -> list[Tensor]:
        return [memory.bare(self.snapshot.tensors[index]) for index in self.verdict.written]

    def copy_written(self) -> list[Tensor]:
        return [tensor.clone() for tensor in self.written()]

    def set_written(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self.written(), values, strict=True):
            tensor.copy_(value)

    def has_same_weights(self) -> bool:
        """Whether the call can be done again exactly. No copy is kept of a weight that the loop writes to."""
        pairs = enumerate(zip(self.checksums, checksums.of(self.snapshot.tensors), strict=True))
        return all(then == now or index in self.verdict.written for index, (then, now) in pairs)

    def training_as_then(self) -> contextlib.AbstractContextManager[None]:
        """Gives the weights the `requires_grad` that they had in the forward, which the user may have changed since.

        Autograd itself drops the gradient of a weight that is frozen now.
        """
        return shares.requiring_grad(self.snapshot.tensors, self.weights_need_grad)

    def new_share(self, inputs: list[Tensor]) -> shares.Share:
        return shares.Share(self.module, self.arguments, self.snapshot.code, inputs, self.verdict.sums)

    def as_leaves(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return shares.as_leaves(inputs, [tensor.requires_grad for tensor in self.inputs])

    def dims_of(self, how: Pass) -> tuple[cuts.Dims, list[list[int]]]:
        """For each result of the pass, its dimension of rows and the pieces' lengths."""
        if how.gives_held:
            lengths = [[of_piece[index] for of_piece in self.output_lengths] for index in how.held]
            return [self.verdict.output_dims[index] for index in how.held], lengths
        dims = [*self.verdict.input_dims, *[None] * len(self.trained)]
        return dims, [self.sizes] * len(dims)


def _forward_as_then(
    recipe: Recipe, inputs: list[Tensor], piece: int, exchange: exchanges.Exchange | None, is_vetted: bool = False
) -> shares.Share:
    """Runs under the call's own state, and leaves no trace."""
    written = [recipe.snapshot.tensors[index] for index in recipe.verdict.written]
    with (
        recipe.snapshot.watch.as_it_was(),
        switches.applied(recipe.switches),
        generators.left_alone(recipe.device),
        memory.holding_other_data(written, recipe.written_before),
    ):
        if recipe.origins:
            generators.start(recipe.device, recipe.origins[piece])
        share, paths = recipe.new_share(inputs), Guard().forward if is_vetted else None
        share.forward(exchange, paths, learns=True, vetted=recipe.verdict.lines)
        return share


def outputs_alone(recipe: Recipe) -> Parts:
    """For a call that is one piece."""
    try:
        return _forward_as_then(recipe, recipe.as_leaves(recipe.inputs), 0, None, is_vetted=True).parts
    except Strayed:
        raise Unshared(DIFFERS, may_pass=True) from None
    except Exception as error:
        raise Unshared(f"it failed ({describe(error)})", may_pass=True) from None


def gradients_alone(recipe: Recipe, gradients: Sequence[Any], how: Pass) -> list[Any]:
    with recipe.training_as_then():
        return _gradients_alone(recipe, gradients, how)


def _gradients_alone(recipe: Recipe, gradients: Sequence[Any], how: Pass) -> list[Any]:
    if not recipe.origins:
        return _forward_as_then(recipe, recipe.as_leaves(recipe.inputs), 0, None).backward(
            gradients, how, recipe.trained, None
        )
    # The draws have to be those that made the outputs, so each piece runs by itself. A BatchNorm's backward needs sums
    # from all pieces, and each round gets them right for one more layer.
    pieces = cuts.cut([tensor.detach() for tensor in recipe.inputs], recipe.verdict.input_dims, recipe.sizes)
    given = cuts.cut_gradients(gradients, recipe.verdict.output_dims, recipe.output_lengths)
    sums, written = list[Tensor](), recipe.copy_written()
    for rounds in itertools.count():
        results, logs = [], []
        for index, piece in enumerate(pieces):
            recipe.set_written(written)
            share = _forward_as_then(recipe, recipe.as_leaves(piece), index, exchanges.Replay(recipe.statistics))
            results.append(share.backward(given[index], how, recipe.trained, exchange := exchanges.Replay(sums)))
            logs.append(exchange.log)
        before, sums = sums, [torch.cat(parts) for parts in zip(*logs, strict=True)]
        if rounds >= len(sums) or (before and all(map(closeness.are_identical, before, sums))):
            break
    return list(map(cuts.join_gradients, zip(*results, strict=True), *recipe.dims_of(how)))


class _NextLayer(BaseException):
    """Ends a piece's run at the first BatchNorm whose statistics are not known yet. It carries the piece's part."""


class _KnownStatistics(exchanges.Exchange):
    """Gives a piece the statistics that earlier runs have found, and ends its run at the first that is not known."""

    is_differentiable = True

    def __init__(self, known: list[Tensor]) -> None:
        self._known = iter(known)

    def gather(self, part: exchanges.Part) -> Tensor:
        if (matrix := next(self._known, None)) is None:
            raise _NextLayer(part())
        return matrix


def _in_one_graph(recipe: Recipe, inputs: list[Tensor]) -> list[shares.Share]:
    """The whole call, or for a call that draws, its pieces. Those run once more for each BatchNorm that joins them."""
    if not recipe.origins:
        return [_forward_as_then(recipe, inputs, 0, None)]
    pieces, known = cuts.cut(inputs, recipe.verdict.input_dims, recipe.sizes), list[Tensor]()
    while True:
        finished, parts = [], list[Tensor]()
        for index, piece in enumerate(pieces):
            try:
                finished.append(_forward_as_then(recipe, piece, index, _KnownStatistics(known)))
            except _NextLayer as reached:
                parts += reached.args
        if finished:
            return finished
        known.append(torch.stack(parts))


def _pull_back(
    outputs: Sequence[Any], gradients: Sequence[Any], leaves: Sequence[Any], creates_graph: bool = True
) -> list[Any]:
    roots = shares.roots_among(outputs, gradients)
    wanted = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    if not (roots and wanted):
        return [None] * len(leaves)
    ends, given = zip(*roots, strict=True)
    with shares.without_hooks(wanted), exchanges.exchanging(None):
        found = iter(torch.autograd.grad(ends, wanted, given, create_graph=creates_graph, allow_unused=True))
    return [next(found) if leaf is not None and leaf.requires_grad else None for leaf in leaves]


def differentiable_gradients(recipe: Recipe, gradients: Sequence[Any], how: Pass) -> list[Any]:
    """For a backward pass with `create_graph=True`, or under `vmap`."""
    count, is_private = len(recipe.inputs), torch.is_grad_enabled()

    def compute(values: Sequence[Any]) -> list[Any]:
        inputs, ran = list(values[:count]), _in_one_graph(recipe, list(values[:count]))
        given = [values[count:]]
        if recipe.origins:
            given = [*cuts.cut_gradients(values[count:], recipe.verdict.output_dims, recipe.output_lengths)]
        with contextlib.ExitStack() as stack:
            stopped = [
                stack.enter_context(shares.holding(share.outputs, own, how.held))
                for share, own in zip(ran, given, strict=True)
            ]
            outputs = [output for share in ran for output in share.outputs]
            found = _pull_back(outputs, list(itertools.chain(*given)), [*inputs, *recipe.trained], is_private)
        if not how.gives_held:
            return found
        return (
            list(map(cuts.join_gradients, zip(*stopped, strict=True), *recipe.dims_of(how)))
            if recipe.origins
            else stopped[0]
        )

    with recipe.training_as_then(), torch.enable_grad():
        if not is_private:
            return compute([*recipe.as_leaves(recipe.inputs), *gradients])
        return list(_Private.apply(compute, recipe, *recipe.inputs, *gradients, *recipe.trained))


@contextlib.contextmanager
def _detached(values: Sequence[Any]) -> Iterator[list[Any]]:
    with torch.enable_grad():
        yield [None if value is None else value.detach().requires_grad_(value.requires_grad) for value in values]


class _Private(torch.autograd.Function):
    """Computes on copies of its values that have no history.

    Otherwise a weight that also helped to make those values would count twice in the gradient.
    """

    @staticmethod
    def forward(context: Any, compute: Compute, recipe: Recipe, *tensors: Any) -> tuple[Any, ...]:
        """The last of the tensors are the recipe's trained weights."""
        context.set_materialize_grads(False)
        context.compute, context.recipe = compute, recipe
        context.save_for_backward(*(values := tensors[: len(tensors) - len(recipe.trained)]))
        with _detached(values) as copies:
            return tuple(None if result is None else result.detach() for result in compute(copies))

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        inner, recipe, values = context.compute, context.recipe, context.saved_tensors
        count = len(values)

        def compute(given: Sequence[Any]) -> list[Any]:
            return _pull_back(inner(given[:count]), given[count:], [*given[:count], *recipe.trained])

        with recipe.training_as_then():
            return None, None, *_Private.apply(compute, recipe, *values, *gradients, *recipe.trained)
