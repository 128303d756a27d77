"""Losses inside a module's forward, as in transformers' models. Each piece gets the loss of the whole batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import exchanges
from .errors import Unshared

_BY_CLASS = ("cross_entropy", "nll_loss")
_BY_ELEMENT = ("mse_loss", "l1_loss", "smooth_l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits")


def _joining(name: str) -> Callable[..., Any]:
    signature = inspect.signature(getattr(functional, name))

    @torch._disable_dynamo
    def loss(*arguments: Any, **options: Any) -> Any:
        plain, exchange = exchanges.plain[name], exchanges.current()
        given = dict(zip(signature.parameters, arguments, strict=False)) | options
        reduction = given.get("reduction", "mean")
        is_old_style = given.get("size_average") is not None or given.get("reduce") is not None
        # With a weight for each element, these two divide by its sum.
        is_weighted = name in ("mse_loss", "l1_loss") and given.get("weight") is not None
        if exchange is None or reduction not in ("mean", "sum") or is_old_style or is_weighted:
            return plain(*arguments, **options)
        losses = plain(**{**given, "reduction": "none"})
        with exchange.reducing(losses):
            own = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
            count = own.new_full((), losses.numel())
            part = torch.stack([count, own, _weight_of(given).to(own) if _has_classes(name, given) else count])
            with torch.set_grad_enabled(exchange.is_differentiable):
                _, total, weight = exchange.gather(lambda: part if exchange.is_differentiable else part.detach()).sum(0)
            total = total if exchange.is_differentiable else _Total.apply(own, total, count)
            return (total / weight if reduction == "mean" else total).to(losses.dtype)

    return loss


def _has_classes(name: str, given: dict[str, Any]) -> bool:
    return name in _BY_CLASS and not given["target"].is_floating_point()


def _weight_of(given: dict[str, Any]) -> Tensor:
    """What a mean over classes divides by."""
    counts = given["target"] != given.get("ignore_index", -100)
    weights = given.get("weight")
    return counts.sum() if weights is None else (weights[(given["target"] * counts).long()] * counts).sum()


class _Total(torch.autograd.Function):
    """The sum over all pieces. Its gradient is that of all pieces' uses of it."""

    @staticmethod
    def forward(context: Any, _own: Tensor, total: Tensor, count: Tensor) -> Tensor:
        context.count = count
        return total.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or (exchange := exchanges.current()) is None:
            raise Unshared("it takes the gradient of a loss inside its forward")
        return exchange.gather(lambda: torch.stack([context.count, gradient]))[:, 1].sum(), None, None


def install() -> None:
    for name in (*_BY_CLASS, *_BY_ELEMENT):
        exchanges.replace(name, _joining(name))
