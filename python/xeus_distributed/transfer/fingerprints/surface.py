"""A digest of what a compiled object holds itself, for a caller who follows the objects inside it anyway."""

from __future__ import annotations

import io
import pickle
from typing import Any

from ... import _core
from ...common.kinds import instance_of
from .values import of

_HOLDING_NUMBERS = ("numpy", "ndarray"), ("torch", "Tensor")


class _Surface(pickle.Pickler):
    """Pickles an object's plain contents. Inner objects become 0, apart from arrays, tensors and bit generators."""

    def reducer_override(self, part: Any) -> Any:
        if part is int or part is list:
            return NotImplemented
        if instance_of(part, "numpy.random", "BitGenerator"):
            return list, ([part.state],)
        return (list, ([of(part).contents],)) if _holds_numbers(part) else (int, ())


def of_surface(value: Any) -> object:
    """None for a value that cannot be pickled."""
    try:
        if _is_only_a_shape(value):
            return None
        if _holds_numbers(value):
            return found if (found := of(value)).is_complete else None
        _Surface(stream := io.BytesIO(), 5).dump(_contents_of_reduced(value.__reduce_ex__(5)))
        return _core.hash_bytes(stream.getbuffer())
    except Exception:
        # Many compiled objects refuse to be pickled, each with an error of its own.
        return None


def _contents_of_reduced(reduced: Any) -> list[Any]:
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]


def _holds_numbers(value: Any) -> bool:
    return any(instance_of(value, *kind) for kind in _HOLDING_NUMBERS)


def _is_only_a_shape(value: Any) -> bool:
    """torch's compiler keeps many tensors without memory, and each leads to all of its caches."""
    if not instance_of(value, "torch", "Tensor") or str(value.layout) != "torch.strided":
        return False
    return bool(value.untyped_storage().device.type == "meta")
