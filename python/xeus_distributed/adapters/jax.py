"""JAX: it is given torchrun's addresses, and its results do not make the notebook take the ranks' devices."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from .. import notices, place
from ..private_names import relied_on
from ..rank import link
from . import has_class_named


def reduce(value: Any, pickler: Any) -> Any:
    if not pickler.homeward or not has_class_named(value, "ArrayImpl"):
        return NotImplemented
    platform = next(iter(value.devices())).platform
    return NotImplemented if platform == "cpu" else (_arrive, (sys.modules["jax"].device_get(value), platform))


def _arrive(array: Any, platform: str) -> Any:
    import jax

    if _has_computed():
        return jax.device_put(array)
    if platform == "tpu":
        notices.say("JAX arrays came back as NumPy arrays, since a notebook that holds the TPU keeps ranks from it")
        return array
    # Or this first use would take three quarters of a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return jax.device_put(array)


@relied_on("JAX", "nothing warns if the ranks run as separate programs")
def _has_computed() -> bool:
    from jax._src.xla_bridge import backends_are_initialized

    return backends_are_initialized()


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
    if place.world_size > 1 and _has_computed() and not sys.modules["jax"].distributed.is_initialized():
        link.notice(f"JAX ran as {place.world_size} separate programs; for one, add init=jax to the cell's first line")
