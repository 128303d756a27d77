"""One shared call in the notebook: it hands the pieces out, runs its own, and joins what comes back."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common import notices
from . import closeness, cuts, redoing, shares
from .crew import Crew, Round
from .errors import HelperLost, Strayed, Unshared, describe
from .guards import Guard
from .layouts import Parts
from .redoing import Recipe
from .state import checksums, generators
from .transport import memory, messages

_LARGEST_COPIED_BYTES = 1 << 16
serials = itertools.count()


class Reports(NamedTuple):
    """How a call tells the cell of what happens in its backward pass."""

    lose: Callable[[str], None]
    is_crew_busy: Callable[[], bool]
    redone: Callable[[str], None]
    """Says that the notebook did the call again alone. It takes a reason if later calls would need that too."""


class SharedCall:
    """One call of a module whose rows are divided between the notebook and its helpers, forward and backward.

    Nothing that a helper sends reaches the user, a gradient or a buffer before every share has succeeded.
    """

    def __init__(
        self, crew: Crew, recipe: Recipe, setting: messages.Setting, guard: Guard | None, reports: Reports
    ) -> None:
        self._guard, self._is_checked = guard or Guard(), False
        self._crew, self.recipe, self._setting, self._reports = crew, recipe, setting, reports
        self._serial = next(serials)
        self._links = crew.links[: len(recipe.sizes) - 1]
        self._share: shares.Share | None = None
        self.need_grad: list[bool] = []

    def __del__(self) -> None:
        self.drop_graphs()

    def drop_graphs(self) -> None:
        if self._share is not None and self._crew.links:
            self._crew.ended_calls.append(self._serial)
        self._share = None

    def _threads(self) -> contextlib.AbstractContextManager[None]:
        return shares.on_threads(self._setting.threads if self.recipe.device.type == "cpu" else torch.get_num_threads())

    def forward(self, kind: int | None, is_checked: bool) -> Parts:
        """The joined outputs, without a graph. After an error, all is as it was before the call."""
        recipe, self._is_checked = self.recipe, is_checked
        # The notebook may have state that the checking helper lacks, as Keras keeps its mode outside the model.
        unwritten = self._copy_unwritten() if is_checked else []
        try:
            outputs = self._forward(kind, is_checked)
            if not all(itertools.starmap(closeness.are_identical, unwritten)):
                raise Unshared(messages.DIFFERS)
            return outputs
        except BaseException:
            for tensor, value in unwritten:
                memory.bare(tensor).copy_(value)
            recipe.snapshot.watch.take_back()
            recipe.set_written(recipe.written_before)
            if recipe.origins:
                generators.start(recipe.device, recipe.origins[0])
            raise
        finally:
            self._crew.weights.doubt(recipe.snapshot.tensors[index] for index in recipe.verdict.written)

    def _copy_unwritten(self) -> list[tuple[Tensor, Tensor]]:
        tensors, written = self.recipe.snapshot.tensors, set(self.recipe.verdict.written)
        small = (
            tensor
            for index, tensor in enumerate(tensors)
            if index not in written and not tensor.requires_grad and tensor.nbytes <= _LARGEST_COPIED_BYTES
        )
        return [(tensor, memory.bare(tensor).clone()) for tensor in small]

    def _forward(self, kind: int | None, is_checked: bool) -> Parts:
        paths = self._guard.forward
        recipe, verdict = self.recipe, self.recipe.verdict
        own, *others = cuts.cut([tensor.detach() for tensor in recipe.inputs], verdict.input_dims, recipe.sizes)
        for index, (link, piece) in enumerate(zip(self._links, others, strict=True), 1):
            seed, audit = recipe.origins[index] if recipe.origins else None, is_checked and index == 1
            order = messages.Forward(
                self._setting, self._serial, kind, is_checked, seed, verdict.written, audit, verdict.kept
            )
            link.send(order, [*piece, *own, *generators.states(recipe.device)] if audit else piece)
        self._share, exchange = recipe.new_share(recipe.as_leaves(own)), Round(self._links, paths)
        failure: BaseException | None = None
        try:
            with self._threads():
                parts = self._share.forward(
                    exchange,
                    None if kind is None else paths,
                    is_checked,
                    verdict.kept,
                    verdict.lines if is_checked else None,
                )
        except HelperLost:
            raise
        except Exception as error:
            # The failure is raised only once the helpers' answers have been read, or the links would be out of step.
            failure = error.with_traceback(None)
        answers, received = exchange.answers(), [link.take() for link in self._links]
        if is_checked and isinstance(failure, Strayed):
            raise Unshared(messages.DIFFERS, may_pass=True)
        _raise_if_a_share_failed(failure, answers, exchange)
        self._guard.review([self._share.reads, *(answer.reads for answer in answers)], is_checked)
        # The weights' attributes are left out, since the compiler sets some. The check, uncompiled, has compared them.
        if change := recipe.snapshot.watch.name_a_change(apart_from=recipe.snapshot.tensors):
            raise Unshared(f"its forward changes {change}; keep that outside the forward", may_pass=True)
        recipe.statistics, self.need_grad = exchange.log, [output.requires_grad for output in parts.tensors]
        if len(parts.tensors) != len(verdict.output_dims) or any(
            answer[:2] != (parts.layout, self.need_grad) for answer in answers
        ):
            raise Unshared("what it returns besides tensors depends on the batch", may_pass=True)
        count = len(parts.tensors)
        pieces = [[output.detach() for output in parts.tensors], *(tensors[:count] for tensors in received)]
        self._compare(pieces, [tensors[count:] for tensors in received])
        joined = list(map(cuts.join, zip(*pieces, strict=True), verdict.output_dims))
        recipe.output_lengths = [cuts.lengths_of(piece, verdict.output_dims) for piece in pieces]
        return parts._replace(tensors=joined)

    def _compare(self, pieces: list[list[Tensor]], extras: list[list[Tensor]]) -> None:
        """Compares what has to be equal in all shares. Each of `extras` is the written weights, and then an audit."""
        recipe, own = self.recipe, pieces[0]
        written = recipe.written()
        uncut = [index for index, dim in enumerate(recipe.verdict.output_dims) if dim is None]
        expected = [*written, *(own[index] for index in uncut)]
        sums = checksums.of(expected)
        for piece, extra in zip(pieces[1:], extras, strict=True):
            found, audited = [*extra[: len(written)], *(piece[index] for index in uncut)], extra[len(written) :]
            if checksums.of(found) != sums and not self._are_close(expected, found):
                raise Unshared("it returns or keeps a value of the whole batch", may_pass=True)
            if audited and not self._are_close(own, audited):
                raise Unshared(messages.DIFFERS, may_pass=True)

    def _are_close(self, expected: list[Tensor], found: list[Tensor]) -> bool:
        tolerance = closeness.tolerance_for([*expected, *self.recipe.inputs, *self.recipe.trained]) / 10
        return len(expected) == len(found) and all(
            closeness.are_close(*pair, tolerance) for pair in zip(expected, found, strict=True)
        )

    def backward(self, gradients: Sequence[Any], how: messages.Pass) -> list[Any]:
        recipe = self.recipe
        if torch.is_grad_enabled() or any(gradient is not None and _is_batched(gradient) for gradient in gradients):
            self._note_redo("it gets gradients of gradients")
            return redoing.differentiable_gradients(recipe, gradients, how)
        # Hooks, custom functions and checkpoints read the model as it is now, and a helper has it as it was.
        has_changed = recipe.verdict.backward_runs_code and recipe.snapshot.watch.has_changed(
            apart_from=recipe.snapshot.tensors
        )
        if self._share is not None and self._crew.links and not has_changed and not self._reports.is_crew_busy():
            written = recipe.copy_written()
            with contextlib.suppress(Unshared), self._reporting_loss():
                return self._backward(self._share, gradients, how)
            recipe.set_written(written)
        self.drop_graphs()
        self._note_redo("it or its globals change before its backward pass" if has_changed else "")
        return redoing.gradients_alone(recipe, gradients, how)

    def _note_redo(self, lasting_reason: str) -> None:
        self._reports.redone(lasting_reason)
        if not self.recipe.has_same_weights():
            notices.say(
                "a call had to be done again for its backward pass, and its weights were written after its forward, "
                "so this step's gradients may differ from the plain cell's"
            )

    @contextlib.contextmanager
    def _reporting_loss(self) -> Iterator[None]:
        try:
            yield
        except HelperLost as error:
            self._reports.lose(str(error))

    def _backward(self, share: shares.Share, gradients: Sequence[Any], how: messages.Pass) -> list[Any]:
        recipe, guard, exchange = self.recipe, self._guard, Round(self._links, self._guard.backward)
        learns, guard.knows_backward = self._is_checked or bool(how.held) or not guard.knows_backward, True
        order = messages.Backward(
            self._serial, how, learns, [tensor.requires_grad for tensor in recipe.snapshot.tensors]
        )
        own, *others = cuts.cut_gradients(gradients, recipe.verdict.output_dims, recipe.output_lengths)
        with in_step(self._reports.lose):
            # A backward pass uses the weights as they are now, also where they were written after the forward.
            self._crew.send_weights(recipe.snapshot.tensors, self._links)
            for link, piece in zip(self._links, others, strict=True):
                link.send(order, piece)
            failure: Exception | None = None
            try:
                with self._threads():
                    results = share.backward(own, how, recipe.trained, exchange, guard.backward, learns)
            except HelperLost:
                raise
            except Exception as error:
                # The helpers' answers have to be read first, or the links would be out of step.
                failure = error
            answers = exchange.answers()
            self._crew.weights.doubt(recipe.snapshot.tensors[index] for index in recipe.verdict.written)
            if not (failure or exchange.has_failed) and all(
                isinstance(answer, messages.Gradients) for answer in answers
            ):
                return self._join(results, how)
            for link in self._links:
                link.take()
        # An error of autograd's own, as for a weight that was changed in place, is the plain cell's too.
        if failure is not None and not isinstance(failure, Unshared | torch.cuda.OutOfMemoryError):
            raise failure
        raise Unshared("a share's backward pass failed")

    def _join(self, own: list[Any], how: messages.Pass) -> list[Any]:
        """The weights' gradients are added as they arrive, so the notebook holds only one set."""
        dims, lengths = self.recipe.dims_of(how)
        count = len(own) if how.gives_held else len(self.recipe.inputs)
        parts, totals = [own[:count]], own[count:]
        del own[count:]
        for link in self._links:
            taken = link.add_to([*[None] * count, *totals])
            parts.append(taken[:count])
            totals = taken[count:]
        return [*map(cuts.join_gradients, zip(*parts, strict=True), dims, lengths), *totals]


@contextlib.contextmanager
def in_step(lose: Callable[[str], None]) -> Iterator[None]:
    """Any error but a refusal may have come in the middle of a transfer, after which the helpers are of no use."""
    try:
        yield
    except (Unshared, HelperLost):
        raise
    except Exception as error:
        raise HelperLost(f"a transfer failed ({describe(error)})") from None
    except BaseException:
        lose("")
        raise


def _is_batched(tensor: Tensor) -> bool:
    return not torch._C._has_storage(tensor) or not memory.is_ordinary(tensor)


def _raise_if_a_share_failed(failure: BaseException | None, answers: list[Any], exchange: Round) -> None:
    refusals = [answer for answer in answers if isinstance(answer, messages.Refusal)]
    if isinstance(failure, Strayed) or any(refusal.has_strayed for refusal in refusals):
        raise Strayed
    if failure is not None and not isinstance(failure, Unshared):
        raise Unshared(f"it failed on a part of the batch ({describe(failure)})", may_pass=True)
    if refusals:
        raise Unshared(refusals[0].reason, refusals[0].may_pass)
    if failure is not None or exchange.has_failed:
        raise failure or Unshared("its shares took different paths", may_pass=True)
