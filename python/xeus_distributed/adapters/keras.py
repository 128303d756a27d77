"""Keras 3: the notebook's own layers, the rank's GPU, and a warning for `fit`, which knows nothing of ranks."""

from __future__ import annotations

import functools
import os
import sys
from importlib import import_module
from typing import Any

from .. import place
from ..private_names import relied_on
from ..rank import link
from . import instance_of
from .gpus import own_gpu


def reduce(value: Any, pickler: Any) -> Any:
    if not instance_of(value, "keras.layers", "Layer"):
        return NotImplemented
    layers = [value]
    with relied_on("Keras", "the notebook's own layers inside a model may not arrive"):
        layers = value._flatten_layers()
    parts = [*layers, getattr(value, "loss", None), getattr(value, "optimizer", None)]
    parts += [getattr(layer, "activation", None) for layer in layers]
    code = [part if hasattr(part, "__name__") else type(part) for part in parts]
    # Keras saves its own archive, which names these and does not hold them.
    custom = {one.__name__: one for one in code if getattr(one, "__module__", None) == "__main__"}
    pickler.findings.runs_on_arrival |= bool(custom)
    if pickler.for_digest:
        # That archive holds the time, so it never compares equal.
        return tuple, ([custom, repr(value.get_config()), value.get_weights()],)
    return _rebuild, (custom, *value.__reduce__())


def _rebuild(custom: dict[str, Any], load: Any, arguments: tuple[Any, ...]) -> Any:
    import keras

    registered = {keras.saving.get_registered_name(one): one for one in custom.values()}
    with keras.saving.custom_object_scope({**custom, **registered}):
        return load(*arguments)


def patch_device(config: Any) -> None:
    """Keras reads this variable as it imports its back end, which is next."""
    if config.backend() == "torch" and import_module("torch").cuda.is_available():
        os.environ.setdefault("KERAS_TORCH_DEVICE", f"cuda:{own_gpu()}")


def patch_fit(models: Any) -> None:
    original = models.Model.fit

    @functools.wraps(original)
    def fit(self: Any, *arguments: Any, **options: Any) -> Any:
        if place.world_size > 1 and _trains_alone(self):
            link.notice(
                f"Keras's fit() shares no gradients, so each of the {place.world_size} ranks trains a model of its "
                "own; for one model, wrap it in DistributedDataParallel and write the training loop"
            )
        return original(self, *arguments, **options)

    models.Model.fit = fit


def _trains_alone(model: Any) -> bool:
    keras = sys.modules["keras"]
    if keras.config.backend() != "torch" or keras.distribution.distribution() is not None:
        return False
    return not any(instance_of(part, "torch.nn.parallel", "DistributedDataParallel") for part in model.modules())
