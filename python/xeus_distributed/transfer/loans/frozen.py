"""Frozen weights that a parcel lacks, and that `recover` finds again among the notebook's models."""

from __future__ import annotations

import collections
import itertools
import sys
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from ...common.private_names import relied_on

_SAMPLED = 1024


def samples_of(model: Any) -> dict[str, int]:
    """By name, a number for each frozen parameter that another model's weights would not give."""
    return {name: _sample_of(one) for name, one in model.named_parameters() if not one.requires_grad}


def _sample_of(parameter: Any) -> int:
    torch, data = sys.modules["torch"], parameter.data
    if type(data) is not torch.Tensor or data.is_meta or data.is_sparse:
        return 0
    sample = data.reshape(-1)[:: data.numel() // _SAMPLED + 1].to("cpu", copy=True).contiguous()
    return zlib.crc32(sample.view(torch.uint8).numpy())


@relied_on("torch", "a model that lacks its frozen weights cannot be recovered")
def fill_in(model: Any, samples: Mapping[str, int], others: Iterable[Any]) -> str:
    """Gives `model` the weights that it lacks. Returns the name of one that no other has, and then changes nothing."""
    torch, by_kind = sys.modules["torch"], collections.defaultdict(list)
    for name, one in (pair for other in others for pair in other.named_parameters(remove_duplicate=False)):
        by_kind[one.shape, one.dtype].append((name, one))
    found = []
    for name, absent in (pair for pair in model.named_parameters() if pair[1].is_meta):
        alike = sorted(by_kind[absent.shape, absent.dtype], key=lambda pair: pair[0] != name)
        same = next((one for _, one in alike if not one.is_meta and _sample_of(one) == samples.get(name)), None)
        if same is None:
            return name
        found.append((absent, same))
    devices = {same.device for _, same in found}
    for one in itertools.chain(model.parameters(), model.buffers()) if len(devices) == 1 else ():
        if not one.is_meta:
            one.data, one.grad = one.data.to(*devices), None
    for absent, same in found:
        twin = torch.Tensor._make_subclass(type(same), same.data, False)
        vars(twin).update(vars(same) | {name: one for name, one in vars(absent).items() if callable(one)})
        # Swapping keeps the object that the optimizer has.
        torch.utils.swap_tensors(absent, twin)
    return ""
