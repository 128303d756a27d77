"""A model's bare tensors, which can be put into another model of its kind when the model itself cannot be rebuilt."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ..common.private_names import relied_on
from .frameworks import keras_weights


def _places_in(model: Any) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each tensor's name in a state dict, the table that holds the tensor, and its key there."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        with relied_on("torch", "the weights of a model that cannot be rebuilt are lost"):
            for table in (module._parameters, module._buffers):
                for key, tensor in table.items():
                    if tensor is not None and key not in getattr(module, "_non_persistent_buffers_set", ()):
                        yield f"{prefix}.{key}".removeprefix("."), table, key


def of(model: Any) -> dict[str, Any]:
    """The state dict, without running its hooks, which may need the other ranks."""
    if keras_weights.is_layer(model):
        return keras_weights.of(model)
    return {name: table[key] for name, table, key in _places_in(model)}


def put_into(model: Any, weights: Mapping[str, Any]) -> bool:
    """Changes nothing unless all of the weights fit. A saved parameter goes in itself, so its optimizer steps it."""
    if keras_weights.is_layer(model):
        return keras_weights.put_into(model, weights)
    places = list(_places_in(model))
    saved = dict(zip(_without_wrappers(list(weights)), weights.values(), strict=True))
    names = _without_wrappers([name for name, _, _ in places])
    if not places or saved.keys() != set(names):
        return False
    replacements = [(table, key, saved[name]) for name, (_, table, key) in zip(names, places, strict=True)]
    if any(getattr(tensor, "shape", None) != table[key].shape for table, key, tensor in replacements):
        return False
    for table, key, tensor in replacements:
        # A frozen weight that the save lacks is the model's own already.
        if not tensor.is_meta and tensor is not table[key]:
            if type(tensor) is type(table[key]):
                tensor.data = tensor.data.to(table[key].device)
                table[key] = tensor
            else:
                table[key].data = tensor.data.to(table[key].device)
    return True


def _without_wrappers(names: list[str]) -> list[str]:
    start = os.path.commonprefix(names).rfind(".") + 1
    return [name[start:] for name in names]
