"""accelerate: one job on CPU ranks too, and a new Accelerator in each cell of a group."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from ...common import place
from ...common.private_names import relied_on
from .. import link


def patch_state(state: Any) -> None:
    """Without `cpu=True`, each CPU rank would decide that it is a job of one process."""
    original = state.PartialState._prepare_backend

    @functools.wraps(original)
    def prepare_backend(self: Any, cpu: bool = False, *more: Any, **options: Any) -> Any:
        backend, kind = original(self, cpu, *more, **options)
        if kind == state.DistributedType.NO and place.world_size > 1 and link.is_rank():
            return original(self, True, *more, **options)
        if kind == state.DistributedType.MULTI_GPU and _share_gpus():
            # Otherwise accelerate would give DDP the local rank as a GPU's number, and NCCL two ranks on one GPU.
            os.environ.setdefault("ACCELERATE_BYPASS_DEVICE_MAP", "true")
            return "gloo", kind
        return backend, kind

    @functools.wraps(wait := state.PartialState.wait_for_everyone)
    def wait_for_everyone(self: Any) -> None:
        """accelerate's barrier also takes the local rank for a GPU's number."""
        if self.distributed_type == state.DistributedType.MULTI_GPU and _share_gpus():
            sys.modules["torch.distributed"].barrier()
        else:
            wait(self)

    state.PartialState._prepare_backend = prepare_backend
    state.PartialState.wait_for_everyone = wait_for_everyone


def _share_gpus() -> bool:
    return 0 < sys.modules["torch"].cuda.device_count() < place.local_world_size


def patch_launcher(launchers: Any) -> None:
    """Makes `notebook_launcher` call the function directly, since the ranks are the processes that it would start."""
    original = launchers.notebook_launcher

    @functools.wraps(original)
    def notebook_launcher(
        function: Any,
        args: Any = (),
        num_processes: int | None = None,
        mixed_precision: str = "no",
        *more: Any,
        **options: Any,
    ) -> Any:
        if not link.is_rank() or (place.world_size == 1 and num_processes != 1):
            return original(function, args, num_processes, mixed_precision, *more, **options)
        if num_processes not in (None, place.local_world_size):
            raise ValueError(
                f"notebook_launcher asks for {num_processes} processes, and the cell has {place.local_world_size}; "
                f"write nprocs={num_processes}, and call the function directly"
            )
        if mixed_precision != "no":
            os.environ["ACCELERATE_MIXED_PRECISION"] = mixed_precision
        function(*args)

    launchers.notebook_launcher = notebook_launcher


def patch_accelerator(accelerator: Any) -> None:
    """Resets accelerate's global state, which outlives the process group and refuses other settings in a later cell."""
    original = accelerator.Accelerator.__init__
    last_cell = None

    @functools.wraps(original)
    def init(self: Any, *arguments: Any, **options: Any) -> None:
        nonlocal last_cell
        _forget_state(is_new_cell=last_cell not in (None, link.cell().serial))
        last_cell = link.cell().serial
        original(self, *arguments, **options)

    accelerator.Accelerator.__init__ = init


@relied_on("accelerate", "a group cannot make a second Accelerator")
def _forget_state(is_new_cell: bool) -> None:
    state = sys.modules["accelerate.state"]
    group_is_gone = (
        state.PartialState._shared_state.get("backend") in ("gloo", "nccl")
        and not sys.modules["torch.distributed"].is_initialized()
    )
    if group_is_gone or is_new_cell:
        state.AcceleratorState._reset_state(reset_partial_state=group_is_gone)
        state.GradientState._reset_state()
