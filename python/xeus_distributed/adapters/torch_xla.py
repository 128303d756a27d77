"""torch_xla under PJRT."""

from __future__ import annotations

import os

from ..rank import link

# torch_xla sets these with setdefault. A notebook that has touched its device has set them for one
# process with every chip, and a rank that inherited them would believe that.
_SET_BY_THE_NOTEBOOK = (
    "PJRT_LOCAL_PROCESS_RANK",
    "PJRT_LOCAL_PROCESS_COUNT",
    "TPU_CHIPS_PER_PROCESS_BOUNDS",
    "TPU_PROCESS_BOUNDS",
    "TPU_PROCESS_ADDRESSES",
    "TPU_PROCESS_PORT",
    "CLOUD_TPU_TASK_ID",
)


def start() -> None:
    import torch.distributed
    import torch_xla.distributed.xla_backend
    import torch_xla.runtime

    if torch.distributed.is_initialized():
        return
    if link.local_world_size > 1:
        for name in _SET_BY_THE_NOTEBOOK:
            os.environ.pop(name, None)
    torch.distributed.init_process_group("xla", init_method="xla://")
    if (joined := torch_xla.runtime.process_count()) != link.world_size:
        device = torch_xla.runtime.device_type()
        link.notice(
            f"XLA's {device} device joined {joined} of the {link.world_size} ranks, so its collectives do not "
            "cross them"
        )
