"""Keras 3: it uses the rank's GPU, and `fit`, which knows nothing of ranks, gets a warning."""

from __future__ import annotations

import functools
import os
import sys
from importlib import import_module
from typing import Any

from ...common import place
from ...common.gpu_placement import own_gpu
from ...common.kinds import instance_of
from .. import link


def patch_device(config: Any) -> None:
    """Sets KERAS_TORCH_DEVICE, which Keras reads next, as it imports its back end."""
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
