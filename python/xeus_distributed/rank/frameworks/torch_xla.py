"""torch_xla under PJRT."""

from __future__ import annotations

import os

from ...common import place
from .. import link

# torch_xla sets these variables with setdefault. A notebook that has touched its device has set them for one process
# with every chip, and a rank that inherited them would believe that.
_SET_BY_THE_NOTEBOOK = (
    "PJRT_LOCAL_PROCESS_RANK",
    "PJRT_LOCAL_PROCESS_COUNT",
    "TPU_PROCESS_ADDRESSES",
    "TPU_PROCESS_PORT",
    "CLOUD_TPU_TASK_ID",
)


def _forget_the_notebooks_own_process() -> None:
    for name in _SET_BY_THE_NOTEBOOK:
        os.environ.pop(name, None)
    # Bounds for several processes are the user's choice of chips.
    if os.environ.get("TPU_PROCESS_BOUNDS") == "1,1,1":
        del os.environ["TPU_PROCESS_BOUNDS"]
        os.environ.pop("TPU_CHIPS_PER_PROCESS_BOUNDS", None)


def start() -> None:
    import torch.distributed
    import torch_xla.distributed.xla_backend
    import torch_xla.runtime

    if torch.distributed.is_initialized():
        return
    if place.local_world_size > 1:
        _forget_the_notebooks_own_process()
    torch.distributed.init_process_group("xla", init_method="xla://")
    if (joined := torch_xla.runtime.world_size()) != place.world_size:
        device = torch_xla.runtime.device_type()
        problem = f"XLA's {device} device has a world size of {joined}, and there are {place.world_size} ranks"
        if device == "TPU" and place.world_size > 1:
            raise RuntimeError(f"{problem}; use nprocs=auto")
        link.notice(f"{problem}, so its collectives do not cross them")
