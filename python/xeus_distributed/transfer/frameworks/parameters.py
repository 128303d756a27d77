"""A parameter that comes back with other data than it has on the rank, and without what a framework has hung on it."""

from __future__ import annotations

from typing import Any

import torch

from .. import rebuild


def reduce(kind: type, data: Any, requires_grad: bool, attributes: dict[str, Any], pickler: Any) -> Any:
    """`data` pickles as a tensor. Gradients and hooks stay behind, since they serve the rank's piece."""
    pickler.findings.has_parameters = True
    return _rebuild, (kind, data, requires_grad), attributes or None, None, None, rebuild.fill_attributes


def _rebuild(kind: Any, data: Any, requires_grad: bool) -> Any:
    if kind is torch.nn.Parameter:
        return kind(data, requires_grad)
    return data.as_subclass(kind).requires_grad_(requires_grad)
