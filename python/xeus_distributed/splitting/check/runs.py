"""One observed run of a model in a check."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from torch import Tensor

from ... import _core
from ...common.installed import is_installed_file
from .. import exchanges, guards, layouts, losses, shares
from ..errors import Unshared
from ..helper.replicas import ModelReplica
from ..state import generators
from ..transport import messages
from . import effects
from .draws import RunDraws
from .lineage import Lineage
from .observer import Observer, Originals


class _Unobserved(exchanges.Exchange):
    """A BatchNorm's statistics and a loss's sum mix the rows by design, so the observer does not see them."""

    def __init__(self, inner: exchanges.Exchange, observer: Observer) -> None:
        self._inner, self._observer = inner, observer
        self.losses: list[Tensor] = []

    def reducing(self, parts: Tensor) -> contextlib.AbstractContextManager[None]:
        self.losses.append(parts.detach())
        return self._observer.paused()

    def gather(self, part: exchanges.Part) -> Tensor:
        with self._observer.paused():
            return self._inner.gather(part)


class ObservedRun:
    """One run of a replica under an observer. Making it runs the forward.

    An effect besides a write to the model's own tensors raises `Unshared`, or is kept in `effect`.
    """

    def __init__(
        self,
        replica: ModelReplica,
        setting: messages.Setting,
        originals: Originals,
        inputs: Sequence[Tensor],
        exchange: exchanges.Exchange,
        draws: RunDraws,
        poison: Callable[[Tensor], None] | None = None,
        cut: Sequence[Tensor] = (),
        finds_sums: bool = False,
        paths: _core.CodePaths | None = None,
    ) -> None:
        self._replica, self._originals = replica, originals
        self.exchange, self.draws, self.observer = exchange, draws, Observer(originals, draws, poison, Lineage(cut))
        self.effect: Unshared | None = None
        """An effect that may be a first run's alone, as a library's warning or an import is."""
        self.backward_runs_code = False
        self.share = replica.new_share(setting, inputs)
        before = layouts.take_apart(self.share.arguments)
        with (
            self._observed(),
            self._keeping_rows_in_torch(),
            losses.summing((), self.observer.lineage.note_sum if finds_sums else None),
        ):
            self.layout = self.share.forward(unobserved := _Unobserved(exchange, self.observer), paths, True).layout
        after = layouts.take_apart(self.share.arguments)
        if (before.layout, list(map(Tensor.data_ptr, before.tensors))) != (
            after.layout,
            list(map(Tensor.data_ptr, after.tensors)),
        ):
            raise Unshared("it changes its arguments")
        self.outputs = [*(output.detach() for output in self.share.outputs), *unobserved.losses]
        """The call's outputs, and then its unreduced losses, which have to be independent of other rows too."""
        self.need_grad = [output.requires_grad for output in self.share.outputs]

    @contextlib.contextmanager
    def _observed(self) -> Iterator[None]:
        others = generators.of_other_libraries()
        with self._replica.unchanged(is_check=True), effects.confined() as printed, self.observer:
            yield
        if generators.of_other_libraries() != others:
            self.effect = Unshared("it draws from Python's or NumPy's generator")
        elif printed.has_text:
            self.effect = Unshared("its forward prints or displays something; do that outside it", may_pass=True)

    def _keeping_rows_in_torch(self) -> contextlib.AbstractContextManager[None]:
        """Refuses a forward that hands rows to NumPy or Python, where they cannot be followed.

        Libraries may still call `tolist`, which they do all the time for lengths and counts.
        """

        def refusing(name: str) -> Callable[..., Any]:
            plain = getattr(Tensor, name)

            def convert(tensor: Tensor, *arguments: Any, **options: Any) -> Any:
                is_users = not is_installed_file(sys._getframe(1).f_code.co_filename)
                if self.observer.lineage.has_rows(tensor) and (name == "numpy" or is_users):
                    raise Unshared(f"its forward takes the batch out of torch, with .{name}()")
                return plain(tensor, *arguments, **options)

            return convert

        return guards.tensor_methods({name: refusing(name) for name in ("numpy", "tolist")})

    def backward(self, gradients: Sequence[Any]) -> list[Any]:
        if not shares.roots_among(self.share.outputs, gradients):
            return [None] * (len(self.share.inputs) + len(self._replica.trained()))
        with self._observed(), contextlib.ExitStack() as undo:
            undo.callback(sys.setprofile, sys.getprofile())
            sys.setprofile(self._note_call)
            how = messages.Pass(held=[], gives_held=False, keeps_graph=False)
            return self.share.backward(
                gradients, how, self._replica.trained(), _Unobserved(self.exchange, self.observer)
            )

    def _note_call(self, frame: FrameType, event: str, _argument: Any) -> None:
        if event == "call" and exchanges.is_in_backward():
            package = (module := frame.f_globals.get("__name__", "")).partition(".")[0]
            is_machinery = package in ("torch", "xeus_distributed") or package in sys.stdlib_module_names
            self.backward_runs_code |= not is_machinery or module.startswith("torch.nn.modules.")

    def end(self) -> dict[int, Tensor]:
        """Frees the graph and restores the weights. Returns the values of those that were written."""
        self.share.outputs = []
        return self._originals.take_back()
