"""Which GPU is this process's own. What was on a GPU in the notebook goes to this GPU."""

from __future__ import annotations

import os
import re
import sys

from . import place

_keeps_placement = place.world_size == 1


def keeps_placement() -> bool:
    """A lone rank that has started no runtime may use every GPU, as the notebook did."""
    return _keeps_placement


def use_only_own_gpu() -> None:
    global _keeps_placement
    _keeps_placement = False


def is_chosen_here() -> bool:
    """Whether this process has been given a GPU to use, as ranks and their children are and the notebook is not."""
    return "XEUS_DISTRIBUTED_GPUS" in os.environ


def own_gpu() -> int:
    return place.local_rank % sys.modules["torch"].cuda.device_count()


def place_of(index: int) -> int | None:
    """The GPU for what was on GPU `index`, or None for the CPU. The notebook gets its results on the CPU."""
    cuda = sys.modules["torch"].cuda
    if not is_chosen_here() or not cuda.is_available():
        return None
    if _keeps_placement and index < cuda.device_count():
        return index
    # Setting the device makes a plain "cuda" mean the GPU that the tensors are on.
    cuda.set_device(own_gpu())
    return own_gpu()


def gpu_named_by(device: object) -> int | None:
    """The index in 1, "cuda:1" or such a `torch.device`, as a device map may have it. None for any other device."""
    match = re.fullmatch(r"(?:cuda:)?(\d+)|cuda", str(device))
    return None if match is None else int(match[1] or 0)
