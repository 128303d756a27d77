"""A Keras model's weights. Keras computes with its own variables, whatever torch's tables of parameters hold."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from ...common.kinds import instance_of


def is_layer(value: Any) -> bool:
    return instance_of(value, "keras.layers", "Layer")


def of(model: Any) -> dict[str, Any]:
    """By position, since Keras numbers its names by how many layers the process has made."""
    optimizer = getattr(model, "optimizer", None)
    groups = {"model": model.variables, "optimizer": optimizer.variables if optimizer and optimizer.built else []}
    return {f"{name}.{at}": variable.value for name, group in groups.items() for at, variable in enumerate(group)}


def put_into(model: Any, weights: Mapping[str, Any]) -> bool:
    """Changes nothing unless the model's own weights fit. The optimizer's state goes in too, where it fits."""
    if not _assign(model.variables, [value for name, value in weights.items() if name.startswith("model.")]):
        return False
    state = [value for name, value in weights.items() if name.startswith("optimizer.")]
    if state and (optimizer := getattr(model, "optimizer", None)) is not None:
        if not optimizer.built:
            optimizer.build(model.trainable_variables)
        _assign(optimizer.variables, state)
    return True


def _assign(variables: list[Any], values: list[Any]) -> bool:
    if not variables or [tuple(one.shape) for one in variables] != [tuple(one.shape) for one in values]:
        return False
    for variable, value in zip(variables, values, strict=True):
        if not getattr(value, "is_meta", False):
            variable.assign(value)
    return True


def take_over(own: Any, saved: Any) -> bool:
    """Makes a model of the same design what `saved` is. A rebuilt one would share no layer with the other models."""
    if not (is_layer(own) and is_layer(saved)) or _design_of(own) != _design_of(saved):
        return False
    for layer, other in zip(own._flatten_layers(), saved._flatten_layers(), strict=True):
        if layer.trainable != other.trainable:
            layer.trainable = other.trainable
    if getattr(saved, "compiled", False):
        with sys.modules["keras"].saving.custom_object_scope(dict(vars(sys.modules["__main__"]))):
            own.compile_from_config(saved.get_compile_config())
    return put_into(own, of(saved))


def _design_of(model: Any) -> list[Any]:
    layers = model._flatten_layers()
    leaves = [layer.get_config() for layer in layers if len(layer._flatten_layers()) == 1]
    settings = [{key: value for key, value in one.items() if key not in ("name", "trainable")} for one in leaves]
    return [[type(layer).__name__ for layer in layers], [tuple(one.shape) for one in model.variables], settings]
