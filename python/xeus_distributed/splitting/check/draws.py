"""Gives each piece its rows of what the whole batch drew, so that a model with dropout can be compared too."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import closeness
from ..errors import Unshared

_RATES = ("dropout_p", "dropout")
_FOR_THE_BATCH = "it makes one random draw for the whole batch"


class Drawn(NamedTuple):
    """One random operator's result in the run of the whole batch."""

    operator: Any
    value: Tensor
    parameters: list[Tensor]
    """What the distribution was made of, such as the probabilities of `bernoulli`."""


def _names_of(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def without_dropout(
    operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Fused attention and recurrent layers keep their masks to themselves, so they are compared without dropout.

    Autograd gives their backward operators the rate too. None for an operator that has no rate.
    """
    for place, name in enumerate(_names_of(operator)):
        if name in _RATES and place < len(arguments):
            return (*arguments[:place], 0.0, *arguments[place + 1 :]), options
        if name in _RATES:
            return arguments, {**options, name: 0.0}
    return None


class RunDraws:
    """Records a run's draws, or with `given` repeats rows `start` to `end` of another run's `rows`."""

    def __init__(self, given: list[Drawn] | None = None, start: int = 0, end: int = 1, rows: int = 1) -> None:
        self.drawn: list[Drawn] = []
        self.has_drawn = False
        self._given = None if given is None else iter(given)
        self._start, self._end, self._rows = start, end, rows
        self._seed = torch.initial_seed()

    def run(self, operator: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if options.get("generator") is not None or torch.initial_seed() != self._seed:
            raise Unshared("it draws from a generator or a seed of its own")
        if (without := without_dropout(operator, arguments, options)) is not None:
            named = dict(zip(_names_of(operator), arguments, strict=False)) | options
            self.has_drawn |= any(named.get(rate) for rate in _RATES) and named.get("train", True)
            return operator(*without[0], **without[1])
        self.has_drawn = True
        if operator is torch.ops.aten.native_dropout.default:
            rows, chance, is_training = arguments
            kept = self._take(operator, operator(*arguments)[1], [])
            return rows * kept * (1 if is_training is False or chance == 1 else 1 / (1 - chance)), kept
        is_filled = operator._schema.is_mutable or operator.overloadpacket.__name__.endswith("like")
        parameters = [argument.clone() for argument in arguments[is_filled:] if isinstance(argument, Tensor)]
        result = operator(*arguments, **options)
        if not isinstance(result, Tensor) or operator.overloadpacket is torch.ops.aten.randperm:
            raise Unshared(_FOR_THE_BATCH)
        return self._take(operator, result, parameters)

    def _take(self, operator: Any, own: Tensor, parameters: list[Tensor]) -> Tensor:
        if self._given is None:
            self.drawn.append(Drawn(operator, own.clone(), parameters))
            return own
        given = next(self._given, None)
        if given is None or given.operator is not operator:
            raise Unshared(_FOR_THE_BATCH)
        if self._end - self._start < self._rows:
            for mine, of_whole in zip(parameters, given.parameters, strict=True):
                part = of_whole if mine.shape == of_whole.shape else self._own_rows(of_whole, mine)
                if not closeness.are_close(part, mine, closeness.tolerance_for([mine])):
                    raise Unshared("what it draws for one row depends on other rows")
            return own.copy_(self._own_rows(given.value, own))
        return own.copy_(given.value)

    def _own_rows(self, whole: Tensor, own: Tensor) -> Tensor:
        differing = [dim for dim, pair in enumerate(zip(whole.shape, own.shape, strict=False)) if pair[0] != pair[1]]
        if len(differing) != 1 or whole.dim() != own.dim():
            raise Unshared(_FOR_THE_BATCH)
        each = whole.shape[differing[0]] // self._rows
        if each * (self._end - self._start) != own.shape[differing[0]]:
            raise Unshared("its random draws cannot be traced to rows")
        return whole.narrow(differing[0], each * self._start, each * (self._end - self._start))
