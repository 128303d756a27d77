"""Losses inside a module's forward, as in transformers' models. Each piece gets the loss of the whole batch."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import exchanges, guards
from .errors import Unshared
from .exchanges import Exchange
from .guards import Site

_BY_CLASS = ("cross_entropy", "nll_loss")
_BY_ELEMENT = ("mse_loss", "l1_loss", "smooth_l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits")


def _over_all_pieces(name: str) -> Callable[..., Any]:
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
        weight_of = functools.partial(_weight_of, given) if _has_classes(name, given) else None
        return _reduce(exchange, losses, reduction == "mean", weight_of)

    return loss


def _reduce(exchange: Exchange, parts: Tensor, is_mean: bool, weight_of: Callable[[], Tensor] | None = None) -> Tensor:
    with exchange.reducing(parts):
        # Doubles hold whole numbers exactly.
        own = torch.sum(
            parts, dtype=torch.promote_types(parts.dtype, torch.float32) if parts.is_floating_point() else torch.float64
        )
        count = own.new_full((), parts.numel())
        part = torch.stack([count, own, count if weight_of is None else weight_of().to(own)])
        with torch.set_grad_enabled(exchange.is_differentiable):
            _, total, weight = exchange.gather(lambda: part if exchange.is_differentiable else part.detach()).sum(0)
        total = total if exchange.is_differentiable else _Total.apply(own, total, count)
        is_widened = parts.is_floating_point() and parts.is_cuda and torch.is_autocast_enabled("cuda") and not is_mean
        dtype = own.dtype if is_widened else parts.dtype if parts.is_floating_point() else torch.int64
        return (total / weight if is_mean else total).to(dtype)


@contextlib.contextmanager
def summing(sites: Collection[Site], at_others: Callable[[Site, Tensor], None] | None = None) -> Iterator[None]:
    """In the block, `x.sum()` and `x.mean()` at these places are over all pieces. A check has found the places."""

    def joining(name: str) -> Callable[..., Any]:
        plain = getattr(Tensor, name)

        @torch._disable_dynamo
        def reduce(site: Site, parts: Tensor) -> Any:
            if site in sites and (exchange := exchanges.current()) is not None:
                return _reduce(exchange, parts, name == "mean")
            result = plain(parts)
            if at_others is not None:
                at_others(site, result)
            return result

        def method(parts: Tensor, *arguments: Any, **options: Any) -> Any:
            if arguments or options or parts.is_complex():
                return plain(parts, *arguments, **options)
            return reduce(guards.site_of(sys._getframe(1)), parts)

        return method

    is_needed = sites or at_others is not None
    with guards.tensor_methods({name: joining(name) for name in ("sum", "mean") if is_needed}):
        yield


def _has_classes(name: str, given: dict[str, Any]) -> bool:
    return name in _BY_CLASS and not given["target"].is_floating_point()


def _weight_of(given: dict[str, Any]) -> Tensor:
    """What a mean over classes divides by."""
    counts = given["target"] != given.get("ignore_index", -100)
    weights = given.get("weight")
    return torch.sum(counts if weights is None else weights[(given["target"] * counts).long()] * counts)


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
        exchanges.replace(name, _over_all_pieces(name))
