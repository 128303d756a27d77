"""JAX: `jax.distributed.initialize` is given torchrun's addresses."""

from __future__ import annotations

import functools
import os
import signal
import sys
import threading
from typing import Any

from ... import _core
from ...common import place
from ...transfer.frameworks.jax import has_computed
from .. import link


def patch_initialize(distributed: Any) -> None:
    original = distributed.initialize

    @functools.wraps(original)
    def initialize(*arguments: Any, **options: Any) -> None:
        if link.is_rank() and not arguments and "coordinator_address" not in options:
            options = {**_cluster(), **options}
        handler = signal.getsignal(signal.SIGTERM)
        original(*arguments, **options)
        # JAX has taken SIGTERM for its notices of preemption, and the rank would no longer save.
        if link.is_rank() and handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
            _core.catch_termination(-1)

    distributed.initialize = initialize


def _cluster() -> dict[str, Any]:
    address = f"{os.environ['MASTER_ADDR']}:{os.environ['XEUS_DISTRIBUTED_SECOND_PORT']}"
    # JAX's own Slurm detection would see only one task on each node.
    cluster = {
        "coordinator_address": address,
        "num_processes": place.world_size,
        "process_id": place.rank,
        "cluster_detection_method": "deactivate",
    }
    if place.world_size == place.local_world_size:
        cluster["coordinator_bind_address"] = address
    if gpus := int(os.environ["XEUS_DISTRIBUTED_GPUS"]):
        sees_one = "," not in os.environ.get("CUDA_VISIBLE_DEVICES", ",")
        cluster["local_device_ids"] = [0 if sees_one else place.local_rank % gpus]
    return cluster


def start() -> None:
    import jax

    if not jax.distributed.is_initialized():
        jax.distributed.initialize()


def warn_if_alone() -> None:
    if place.world_size > 1 and has_computed() and not sys.modules["jax"].distributed.is_initialized():
        link.notice(f"JAX ran as {place.world_size} separate programs; for one, add init=jax to the cell's first line")
