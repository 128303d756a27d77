"""A DeepSpeed model's parameters. Under ZeRO 1 and 2 each rank has them whole, and under ZeRO 3 a piece of each."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch.utils.weak import WeakIdKeyDictionary

from ..partial_state import PartialStateError
from . import parameters, pieces


class _Managed(NamedTuple):
    """What a rank has noted about a parameter that it gave to DeepSpeed."""

    own_attributes: frozenset[str]
    """Those that the parameter had before DeepSpeed added its own."""
    masters: list[weakref.ref[Any]]
    """The copies that the optimizer steps in the place of the model's parameters."""


_managed = WeakIdKeyDictionary()


def note_before_engine(weights: Iterable[Any]) -> None:
    for weight in weights:
        if weight not in _managed:
            _managed[weight] = _Managed(frozenset(() if is_partitioned(weight) else vars(weight)), [])


def note_masters(weights: Iterable[Any], masters: Iterable[Any]) -> None:
    references = [weakref.ref(master) for master in masters]
    for weight in weights:
        if weight in _managed and weight.requires_grad:
            _managed[weight] = _managed[weight]._replace(masters=references)


def is_managed(tensor: Any) -> bool:
    return is_partitioned(tensor) or (len(_managed) > 0 and tensor in _managed)


def is_partitioned(tensor: Any) -> bool:
    return "ds_tensor" in getattr(tensor, "__dict__", ())


def why_not_whole(weight: Any) -> str | None:
    """The reason, if the ranks' pieces of this parameter cannot be joined."""
    if not is_partitioned(weight):
        return None
    piece = weight.ds_tensor
    if getattr(piece, "final_location", None) == "nvme":
        return "ZeRO 3 keeps its weights on NVMe"
    if piece is None or hasattr(piece, "ds_quant_scale") or piece.dtype != weight.dtype:
        return "ZeRO 3 keeps its weights quantized"
    if not hasattr(weight, "ds_zero_partition_rank"):
        return "this version of DeepSpeed does not say which piece of a ZeRO 3 weight a rank has"
    return None


def reduce(weight: Any, pickler: Any) -> Any:
    managed = _managed.get(weight, _Managed(frozenset(), []))
    pickler.findings.storages.add(id(weight))
    pickler.findings.storages.update(id(master) for reference in managed.masters if (master := reference()) is not None)
    data = _split(weight, pickler) if is_partitioned(weight) else weight.data
    attributes = {name: value for name, value in vars(weight).items() if name in managed.own_attributes}
    return parameters.reduce(type(weight), data, weight.requires_grad, attributes, pickler)


def _split(weight: Any, pickler: Any) -> pieces.SplitTensor:
    if reason := why_not_whole(weight):
        raise PartialStateError(f"{reason}; save it with the engine's save_checkpoint")
    start = min(weight.ds_zero_partition_rank * weight.ds_tensor.numel(), weight.ds_numel)
    # The last ranks' pieces end in padding.
    data = weight.ds_tensor.detach()[: weight.ds_numel - start]
    piece = pieces.Piece(data, start, tuple(weight.ds_shape), pieces.row_major(weight.ds_shape))
    return pieces.SplitTensor(weight, piece, (), pickler)
