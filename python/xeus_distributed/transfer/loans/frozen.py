"""Frozen weights that a parcel lacks, and that `recover` finds again among the notebook's models."""

from __future__ import annotations

import collections
import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from ... import _core
from ...common.private_names import relied_on
from . import borrowing

DIGEST = "digest_of_absent_weights"
"""The attribute in which a parameter without contents says which weights it stands for."""


def digests_of(model: Any) -> dict[str, int]:
    """By name, a number for each frozen parameter that any change to it, or to its quantisation's scales, alters."""
    return {name: digest_of(parameter) for name, parameter in model.named_parameters() if not parameter.requires_grad}


def digest_of(parameter: Any) -> int:
    torch, data = sys.modules["torch"], parameter.data
    if type(data) is not torch.Tensor or data.is_meta or data.is_sparse:
        return 0
    own, *others = borrowing.storages_of(parameter)
    if not data.is_contiguous() or data.nbytes != own.nbytes():
        own = data.clone(memory_format=torch.contiguous_format).untyped_storage()
    return _core.hash_bytes(repr([borrowing.digest_of(storage) for storage in (own, *others)]).encode())


@relied_on("torch", "a model that lacks its frozen weights cannot be recovered")
def fill_in(model: Any, digests: Mapping[str, int], others: Iterable[Any]) -> str:
    """Gives `model` the weights that it lacks. Returns the name of one that no other has, and then changes nothing."""
    torch, by_kind = sys.modules["torch"], collections.defaultdict(list)
    for other in others:
        for name, parameter in other.named_parameters(remove_duplicate=False):
            by_kind[parameter.shape, parameter.dtype].append((name, parameter))
    found = []
    for name, absent in model.named_parameters():
        if not absent.is_meta:
            continue
        alike = sorted(by_kind[absent.shape, absent.dtype], key=lambda pair: pair[0] != name)
        wanted = vars(absent).get(DIGEST) or digests.get(name)
        same = next((weight for _, weight in alike if not weight.is_meta and digest_of(weight) == wanted), None)
        if same is None:
            return name
        found.append((absent, same))
    devices = {same.device for _, same in found}
    if len(devices) == 1:
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            if not tensor.is_meta:
                tensor.data, tensor.grad = tensor.data.to(*devices), None
    for absent, same in found:
        twin = torch.Tensor._make_subclass(type(same), same.data, False)
        vars(twin).update(vars(same) | {name: value for name, value in vars(absent).items() if callable(value)})
        # Swapping keeps the object that the optimizer has.
        torch.utils.swap_tensors(absent, twin)
    return ""
