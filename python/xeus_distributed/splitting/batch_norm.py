"""BatchNorm on a piece of a batch, with the statistics of the whole batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import exchanges
from .errors import Unshared


def install() -> None:
    exchanges.replace("batch_norm", _batch_norm)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    run = _in_training if training else exchanges.plain["batch_norm"]
    return run(input, running_mean, running_var, weight, bias, training, momentum, eps)


@torch._disable_dynamo
def _in_training(*arguments: Any) -> Any:
    rows, running_mean, running_var, weight, bias, _, momentum, eps = arguments
    if (exchange := exchanges.current()) is None:
        return exchanges.plain["batch_norm"](*arguments)
    # Half precision would overflow.
    dtype = torch.promote_types(rows.dtype, torch.float32)
    is_differentiable = exchange.is_differentiable
    with torch.set_grad_enabled(is_differentiable):
        parts = exchange.gather(lambda: _moments(rows, dtype, is_differentiable))
        counts, (means, variances) = parts[:, :1], parts[:, 1:].chunk(2, 1)
        count = counts.sum()
        mean = (means * counts).sum(0) / count
        variance = ((variances + (means - mean).square()) * counts).sum(0) / count
    if running_mean is not None and running_var is not None:
        running_mean.data.copy_(running_mean.to(dtype).lerp(mean.detach(), momentum))
        running_var.data.copy_(running_var.to(dtype).lerp((variance * count / (count - 1)).detach(), momentum))
    weight = torch.ones_like(mean) if weight is None else weight.to(dtype)
    bias = torch.zeros_like(mean) if bias is None else bias.to(dtype)
    if is_differentiable:
        scale = weight * (variance + eps).rsqrt()
        return ((rows - _broadcast(mean, rows)) * _broadcast(scale, rows) + _broadcast(bias, rows)).to(rows.dtype)
    return _Normalised.apply(rows, weight, bias, mean, variance, eps)


def _broadcast(by_channel: Tensor, like: Tensor) -> Tensor:
    return by_channel.view(-1, *[1] * (like.dim() - 2))


def _count_per_channel(rows: Tensor, like: Tensor) -> Tensor:
    return like.new_full((1,), rows.numel() // rows.shape[1])


def _moments(rows: Tensor, dtype: torch.dtype, is_differentiable: bool) -> Tensor:
    if is_differentiable:
        variance, mean = torch.var_mean(rows.to(dtype), [0, *range(2, rows.dim())], correction=0)
    else:
        # This kernel is several times quicker than var_mean, and computes in the type of its running statistics.
        mean, variance = torch.batch_norm_update_stats(rows, *rows.new_zeros(2, rows.shape[1], dtype=dtype), 0.0)
    return torch.cat([_count_per_channel(rows, mean), mean, variance])


class _Normalised(torch.autograd.Function):
    """Normalises a piece with the whole batch's statistics. Its backward pass exchanges sums with the other pieces."""

    @staticmethod
    def forward(
        context: Any, rows: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
    ) -> Tensor:
        context.save_for_backward(rows, weight, mean, variance)
        context.eps = eps
        return torch.native_batch_norm(rows, weight, bias, mean, variance, False, 0.0, eps)[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() or (exchange := exchanges.current()) is None:
            raise Unshared("it takes gradients through BatchNorm inside its forward")
        rows, weight, mean, variance = context.saved_tensors
        inverse = (variance + context.eps).rsqrt()
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            gradient, rows, weight, None, None, mean, inverse, True, context.eps, [False, True, True]
        )
        if not context.needs_input_grad[0]:
            return None, of_weight, of_bias, None, None, None
        totals = exchange.gather(lambda: torch.cat([_count_per_channel(rows, mean), of_weight, of_bias])).sum(0)
        scale = weight * inverse
        slope, offset = totals[1:].view(2, -1) * (-scale / totals[0])
        through_statistics = torch.native_batch_norm(rows, slope, offset, mean, variance, False, 0.0, context.eps)[0]
        return through_statistics.addcmul_(gradient, _broadcast(scale, rows)), of_weight, of_bias, None, None, None
