"""JAX: it reads none of torchrun's variables, so they are passed to it."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from ..rank import link


def patch_initialize(distributed: Any) -> None:
    original = distributed.initialize

    @functools.wraps(original)
    def initialize(*arguments: Any, **options: Any) -> None:
        if link.is_rank() and not arguments and "coordinator_address" not in options:
            options = {**_cluster(), **options}
        original(*arguments, **options)

    distributed.initialize = initialize


def _cluster() -> dict[str, Any]:
    address = f"{os.environ['MASTER_ADDR']}:{os.environ['XEUS_DISTRIBUTED_SECOND_PORT']}"
    # Its Slurm detector would see one task a node.
    cluster = {
        "coordinator_address": address,
        "num_processes": link.world_size,
        "process_id": link.rank,
        "cluster_detection_method": "deactivate",
    }
    if link.world_size == link.local_world_size:
        cluster["coordinator_bind_address"] = address
    if gpus := int(os.environ["XEUS_DISTRIBUTED_GPUS"]):
        sees_one = "," not in os.environ.get("CUDA_VISIBLE_DEVICES", ",")
        cluster["local_device_ids"] = [0 if sees_one else link.local_rank % gpus]
    return cluster


def start() -> None:
    import jax

    if not jax.distributed.is_initialized():
        jax.distributed.initialize()


def warn_if_alone() -> None:
    bridge, distributed = sys.modules.get("jax._src.xla_bridge"), sys.modules.get("jax._src.distributed")
    has_computed = getattr(bridge, "backends_are_initialized", bool)()
    if (
        link.world_size > 1
        and has_computed
        and getattr(getattr(distributed, "global_state", None), "num_processes", 1) == 1
    ):
        link.notice(f"JAX ran as {link.world_size} separate programs; for one, add init=jax to the cell's first line")
