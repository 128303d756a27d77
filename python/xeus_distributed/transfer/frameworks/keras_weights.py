"""A Keras model's weights. Keras computes with its own variables, whatever torch's tables of parameters hold."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from ...common.kinds import instance_of
from ...common.private_names import relied_on


def is_layer(value: Any) -> bool:
    return instance_of(value, "keras.layers", "Layer")


def _optimizers_of(model: Any) -> dict[str, Any]:
    """The model's optimizers by attribute. There may be several, as in a GAN."""
    return {name: value for name, value in vars(model).items() if instance_of(value, "keras.optimizers", "Optimizer")}


def of(model: Any) -> dict[str, Any]:
    """The model's and its optimizers' variables by position, since Keras's names depend on the layers made so far."""
    positions = {id(variable): index for index, variable in enumerate(model.variables)}
    found = {f"model.{index}": variable.value for index, variable in enumerate(model.variables)}
    for name, optimizer in _optimizers_of(model).items():
        with relied_on("Keras", "an optimizer's state is not saved"):
            stepped = [positions.get(id(variable)) for variable in optimizer._trainable_variables]
            if optimizer.built and None not in stepped:
                found[f"stepped by {name}"] = sys.modules["torch"].tensor(stepped)
                found |= {f"{name}.{index}": variable.value for index, variable in enumerate(optimizer.variables)}
    return found


def put_into(model: Any, weights: Mapping[str, Any]) -> bool:
    """Changes nothing unless the model's own weights fit. Each optimizer's state goes in too, where it fits."""
    variables = model.variables
    if not _assign(variables, _part_of(weights, "model")):
        return False
    for name, optimizer in _optimizers_of(model).items():
        if (stepped := weights.get(f"stepped by {name}")) is not None:
            if not optimizer.built:
                optimizer.build([variables[index] for index in stepped.tolist()])
            _assign(optimizer.variables, _part_of(weights, name))
    return True


def _part_of(weights: Mapping[str, Any], owner: str) -> list[Any]:
    return [value for name, value in weights.items() if name.startswith(f"{owner}.")]


def _assign(variables: list[Any], values: list[Any]) -> bool:
    if not variables or [tuple(variable.shape) for variable in variables] != [tuple(value.shape) for value in values]:
        return False
    for variable, value in zip(variables, values, strict=True):
        if not getattr(value, "is_meta", False):
            variable.assign(value)
    return True


def take_over(own: Any, saved: Any, weights: Mapping[str, Any]) -> bool:
    """Gives `own` the weights and settings of `saved`, if both have the same design.

    Using `saved` itself would not do, since a rebuilt model shares no layer with the notebook's other models.
    """
    if not (is_layer(own) and is_layer(saved)) or _design_of(own) != _design_of(saved):
        return False
    for layer, other in zip(own._flatten_layers(), saved._flatten_layers(), strict=True):
        if layer.trainable != other.trainable:
            layer.trainable = other.trainable
    if getattr(saved, "compiled", False):
        with sys.modules["keras"].saving.custom_object_scope(dict(vars(sys.modules["__main__"]))):
            own.compile_from_config(saved.get_compile_config())
    return put_into(own, weights or of(saved))


def _design_of(model: Any) -> list[Any]:
    layers = model._flatten_layers()
    leaves = [layer.get_config() for layer in layers if len(layer._flatten_layers()) == 1]
    settings = [{key: value for key, value in config.items() if key not in ("name", "trainable")} for config in leaves]
    return [
        [type(layer).__name__ for layer in layers],
        [tuple(variable.shape) for variable in model.variables],
        settings,
    ]
