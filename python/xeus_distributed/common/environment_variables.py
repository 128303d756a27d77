"""Sets and removes environment variables."""

from __future__ import annotations

import os
from collections.abc import Mapping

# A rank's devices and its place in the world are set as it starts, whatever the notebook has had or has since.
FIXED_AT_LAUNCH = {
    "WANDB_SERVICE",
    "CUDA_VISIBLE_DEVICES",
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
}


def set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
