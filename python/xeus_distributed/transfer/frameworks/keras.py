"""Keras 3: a model travels with the notebook's own layers."""

from __future__ import annotations

import json
import re
import sys
from types import FunctionType
from typing import Any

from ...common.kinds import instance_of
from ...common.private_names import relied_on


def reduce(value: Any, pickler: Any) -> Any:
    if not instance_of(value, "keras.layers", "Layer"):
        return NotImplemented
    layers = [value]
    with relied_on("Keras", "the notebook's own layers inside a model may not arrive"):
        layers = value._flatten_layers()
    parts = [*layers, getattr(value, "loss", None), getattr(value, "optimizer", None), *_named_in_settings(value)]
    parts += [getattr(layer, "activation", None) for layer in layers]
    code = [part if hasattr(part, "__name__") else type(part) for part in parts]
    # Keras saves its own archive, which names the notebook's classes and functions but does not hold them.
    custom = {
        definition.__name__: definition for definition in code if getattr(definition, "__module__", None) == "__main__"
    }
    pickler.findings.runs_on_arrival |= bool(custom)
    if pickler.for_digest:
        # Keras's archive holds the time, so it never compares equal.
        return tuple, ([custom, repr(value.get_config()), value.get_weights()],)
    return _rebuild, (custom, *value.__reduce__())


def _named_in_settings(layer: Any) -> list[Any]:
    """The notebook's functions and classes that the archive names, such as a metric, a schedule or a regulariser."""
    words = set(re.findall(r"\w+", json.dumps(sys.modules["keras"].saving.serialize_keras_object(layer), default=repr)))
    named = (value for name, value in list(vars(sys.modules["__main__"]).items()) if name in words)
    return [value for value in named if isinstance(value, type | FunctionType)]


def _rebuild(custom: dict[str, Any], load: Any, arguments: tuple[Any, ...]) -> Any:
    import keras

    registered = {keras.saving.get_registered_name(definition): definition for definition in custom.values()}
    with keras.saving.custom_object_scope({**custom, **registered}):
        return load(*arguments)
