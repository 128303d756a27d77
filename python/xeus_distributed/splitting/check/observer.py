"""Watches each operator of a run in a check: what it draws, what it writes, and where NaN has got to."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import closeness
from ..errors import Unshared
from ..transport import memory
from ..weighing import QuietMode, tensors_in
from .draws import RunDraws, without_dropout
from .lineage import Lineage

_LARGEST_COPIED_BYTES = 1 << 20


class Originals:
    """Keeps a copy of each weight from before its first write, so that every run of a check starts alike."""

    def __init__(self, weights: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
        self._weights = weights
        self._by_memory = {memory.address_of(weight): index for index, weight in enumerate(weights) if weight.numel()}
        self._inputs = {memory.address_of(tensor) for tensor in inputs if tensor.numel()}
        self._written: set[int] = set()
        # Some operators update running statistics without declaring that they write.
        self._copies = {
            index: memory.bare(weight).clone()
            for index, weight in enumerate(weights)
            if not isinstance(weight, torch.nn.Parameter) and weight.nbytes <= _LARGEST_COPIED_BYTES
        }
        self._data = [memory.bare(weight) for weight in weights]

    def before_write(self, tensor: Tensor) -> None:
        if tensor.layout is not torch.strided or not tensor.numel():
            return
        if memory.address_of(tensor) in self._inputs:
            raise Unshared("it changes its inputs in place")
        if (index := self._by_memory.get(memory.address_of(tensor))) is not None:
            self._written.add(index)
            if index not in self._copies:
                self._copies[index] = self._data[index].clone()

    def written_now(self) -> dict[int, Tensor]:
        """Copies of the weights that this run or an earlier one has written."""
        self._written |= {index for index, data in enumerate(self._data) if not data.is_set_to(self._weights[index])}
        self._written |= {
            index for index, copy in self._copies.items() if not closeness.are_identical(copy, self._weights[index])
        }
        return {index: memory.bare(self._weights[index]).clone() for index in sorted(self._written)}

    def take_back(self) -> dict[int, Tensor]:
        """Restores the weights, and returns the values that the run had left in them."""
        left = self.written_now()
        for index in left:
            self._weights[index].data = self._data[index]
            if index in self._copies:
                self._data[index].copy_(self._copies[index])
        if any(
            (left[index].shape, left[index].dtype) != (self._data[index].shape, self._data[index].dtype)
            for index in left
        ):
            raise Unshared("its forward changes the shape or type of its own tensors", may_pass=True)
        return left


class Observer(QuietMode):
    """Sees each operator of a check's run. It directs the draws, notes the writes, and follows rows and NaN."""

    def __init__(
        self, originals: Originals, draws: RunDraws, poison: Callable[[Tensor], None] | None, lineage: Lineage
    ) -> None:
        """`poison` gets each embedding's output, since token numbers cannot be NaN themselves."""
        super().__init__()
        self._originals, self._draws, self._poison = originals, draws, poison
        self._is_paused, self.lineage = False, lineage
        self.operators: list[tuple[str, list[torch.Size]]] = []
        self.made: set[int] = set()
        """The addresses of the operators' results."""
        self.all_nan: set[tuple[int, str]] = set()
        """The place and name of each operator whose result was NaN throughout."""

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def __torch_dispatch__(self, operator: Any, _kinds: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if operator.is_view:
            return operator(*arguments, **options)
        if self._is_paused:
            self.lineage.forget(list(tensors_in(result := operator(*arguments, **options))))
            return result
        if operator is torch.ops.aten.embedding.default and arguments[3:4] == (True,):
            raise Unshared("it scales an embedding's gradients by how often the whole batch has each token")
        # In inference mode, an operator such as `dropout` arrives before it has been taken apart.
        if torch.is_inference_mode_enabled():
            with self:
                if (result := operator.decompose(*arguments, **options)) is not NotImplemented:
                    return result
        if operator._schema.is_mutable:
            for place, argument in enumerate(operator._schema.arguments):
                if argument.alias_info is not None and argument.alias_info.is_write:
                    for tensor in tensors_in(
                        arguments[place] if place < len(arguments) else options.get(argument.name)
                    ):
                        self._originals.before_write(tensor)
        is_draw = torch.Tag.nondeterministic_seeded in operator.tags
        if not is_draw and "_backward" in operator.__name__:
            arguments, options = without_dropout(operator, arguments, options) or (arguments, options)
        result = self._draws.run(operator, arguments, options) if is_draw else operator(*arguments, **options)
        results = [tensor for tensor in tensors_in(result) if memory.is_ordinary(tensor)]
        self.operators.append((name := operator.__name__, [tensor.shape for tensor in results]))
        self.lineage.note(operator, arguments, options, results)
        if not operator._schema.is_mutable:
            self.made.update(map(memory.address_of, results))
        if self._poison is not None and results and "empty" not in name:
            if operator is torch.ops.aten.embedding.default and self.lineage.has_rows(arguments[1]):
                self._poison(result)
            if _is_all_nan(results[0]):
                self.all_nan.add((len(self.operators), name))
        return result


def _is_all_nan(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or not tensor.numel():
        return False
    return all(math.isnan(tensor[(end,) * tensor.dim()]) for end in (0, -1)) and bool(tensor.isnan().all())
