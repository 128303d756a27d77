"""torch.distributed in a rank: its rendezvous, starting it, and getting out of a collective that will never finish."""

from __future__ import annotations

import _thread
import collections
import contextlib
import functools
import gc
import os
import socket
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

from ...common import place
from ...common.gpu_placement import own_gpu
from ...common.kinds import has_class_named, instance_of
from ...common.private_names import relied_on
from .. import gpu_work, link
from . import nccl, queued_updates

_WAITS_FOR_GPU = ("wait_for_queued_work", "wait_for_event")
_UNUSED_TAG = 0x78646973
_store: Any = None
_latest_meeting: Any = None
"""The part of the store that the latest rendezvous used."""
_inits_by_cell: collections.Counter[int] = collections.Counter()
started_at_ns = 0
"""When the process group began. An earlier group had the same names."""
_is_aborted = False
_was_nccl_aborted = False
_stale_models: weakref.WeakSet[Any] = weakref.WeakSet()
"""The models that still hold a process group which was lost."""
_aborting = threading.Lock()


def _distributed() -> Any:
    """`torch.distributed`, which this module cannot import, since it is itself imported during torch's import."""
    return sys.modules["torch.distributed"]


def patch_rendezvous(rendezvous: Any) -> None:
    """torchrun hosts the store for its workers. Here rank 0 does, once, with fresh keys for every init."""
    original = rendezvous._create_c10d_store

    @functools.wraps(original)
    def create_store(
        host: str, port: int, rank: int, world_size: int, timeout: timedelta, *more: Any, **options: Any
    ) -> Any:
        is_ours = (
            link.is_rank()
            and host in (link.master_address, "localhost")
            and (port, rank, world_size) == (link.master_port, place.rank, place.world_size)
        )
        return _meet_in_store(timeout) if is_ours else original(host, port, rank, world_size, timeout, *more, **options)

    rendezvous._create_c10d_store = create_store


def patch_init(c10d: Any) -> None:
    """gloo lets a rank go on while its peers still connect to it. If its cell then ends, their call fails."""
    original = c10d.init_process_group

    @functools.wraps(original)
    def init_process_group(*arguments: Any, **options: Any) -> None:
        earlier = _latest_meeting
        original(*arguments, **options)
        if _latest_meeting is not earlier:
            _leave_together(_latest_meeting)

    c10d.init_process_group = init_process_group


def patch_destroy(c10d: Any) -> None:
    """Freeing a gloo group just after a collective can hang: torch holds the GIL, and joins a thread that needs it."""
    original = c10d.destroy_process_group

    def hold_until_idle(_ending: list[Any]) -> None:
        time.sleep(0.5)

    @functools.wraps(original)
    def destroy_process_group(group: Any = None) -> None:
        ending = [
            known for known in groups() if group in (None, known) and "nccl" not in c10d.get_backend_config(known)
        ]
        original(group)
        _thread.start_new_thread(hold_until_idle, (ending,))

    c10d.destroy_process_group = destroy_process_group


def _meet_in_store(timeout: timedelta) -> Any:
    global _store, _latest_meeting, started_at_ns
    started_at_ns = time.time_ns()
    if _store is None:
        _store = _open_store(timeout)
    _store.set_timeout(timeout)
    serial = link.cell().serial
    _inits_by_cell[serial] += 1
    _latest_meeting = _distributed().PrefixStore(f"{serial}.{_inits_by_cell[serial]}", _store)
    _wait_for_all(_latest_meeting, "arrived")
    return _latest_meeting


def _wait_for_all(meeting: Any, stage: str) -> None:
    meeting.add(stage, 1)
    _wait_until(lambda: meeting.add(stage, 0) >= place.world_size, _store.timeout)


def _leave_together(meeting: Any) -> None:
    _wait_for_all(meeting, "connected")
    # The store ends with rank 0, which therefore leaves last.
    if place.rank == 0:
        _wait_for_all(meeting, "left")
    else:
        meeting.add("left", 1)


def _open_store(timeout: timedelta) -> Any:
    options: dict[str, Any] = {"timeout": timeout, "wait_for_workers": False}
    if sys.modules["torch"].__version__ < "2.8":
        # Before torch 2.8, the libuv store refuses a socket that is already listening.
        options["use_libuv"] = False
    if place.rank == 0:
        # Left to itself, torch listens on every interface.
        listener = socket.create_server(
            (link.master_address if place.world_size == place.local_world_size else "", link.master_port), backlog=4096
        )
        options.update(is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
    else:
        # torch's own retries start half a second apart.
        _wait_until(_is_listening, timeout)
    return _distributed().TCPStore(link.master_address, link.master_port, **options)


def _is_listening() -> bool:
    with socket.socket() as probe:
        # A socket that Linux gives the very port which it calls connects to itself.
        return (
            probe.connect_ex((link.master_address, link.master_port)) == 0
            and probe.getsockname() != probe.getpeername()
        )


def _wait_until(condition: Callable[[], bool], timeout: timedelta) -> None:
    """Polls in Python, where an interrupt can end the wait for a rank that will never come."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > timeout.total_seconds():
            raise TimeoutError(f"not every rank called init_process_group within {timeout}")
        time.sleep(min(0.0005 + waited / 50, 0.1))


def has_started() -> bool:
    return _store is not None


def _is_running() -> bool:
    is_initialized = getattr(_distributed(), "is_initialized", None)
    return is_initialized is not None and is_initialized()


def start(init: str) -> None:
    import torch

    has_gpu = torch.cuda.is_available()
    if init == "nccl" and not has_gpu:
        raise RuntimeError(
            f"init=nccl needs CUDA, and torch {torch.__version__} cannot use it here; is it a CPU build?"
        )
    if init == "auto":
        gpus = max(torch.cuda.device_count(), int(os.environ["XEUS_DISTRIBUTED_GPUS"])) if has_gpu else 0
        is_mig = os.environ["XEUS_DISTRIBUTED_HAS_MIG"] and place.local_world_size > 1
        init = "nccl" if gpus >= place.local_world_size and not is_mig else "gloo"
    if has_gpu:
        torch.cuda.set_device(own_gpu())
    if not _is_running():
        if init == "nccl":
            nccl.start()
        else:
            torch.distributed.init_process_group(init)
    elif init not in (backends := torch.distributed.get_backend_config()):
        link.notice(f"the group's process group already runs on {backends}, so init={init} does nothing")


def groups() -> list[Any]:
    if not _is_running():
        return []
    with relied_on("torch", "only the default process group can be rescued"):
        return list(_distributed().distributed_c10d._world.pg_map)
    return [_distributed().group.WORLD]


def calls_made(group: Any) -> int:
    # Some back ends do not count.
    with contextlib.suppress(RuntimeError), relied_on("torch", "after an error, stop the group and start it again"):
        return int(group._get_sequence_number_for_group())
    return 0


def is_aborted() -> bool:
    return _is_aborted


def has_peers() -> bool:
    return _is_running() and place.world_size > 1


def uses_nccl(group: Any = None) -> bool:
    # get_backend says "undefined" for a group that was started without naming one.
    return "nccl" in _distributed().get_backend_config(group)


def are_queued() -> bool:
    """Whether this rank's collectives return at once, and wait for its peers on a GPU."""
    return gpu_work.cuda_in_use() is not None and has_peers() and uses_nccl()


def before_update(optimizer: Any) -> None:
    if are_queued():
        queued_updates.before_update(optimizer)
    if _was_nccl_aborted:
        raise RuntimeError("NCCL's communicator was aborted, so the gradients may not be whole and no step is made")


def abort_if_stuck() -> None:
    """After an error, aborts the collectives if the GPU's queued work does not finish.

    Equal counts of calls on all ranks would not show that the calls met, since sends are not counted.
    """
    if are_queued() and gpu_work.is_stuck(1):
        abort()
    # Another thread's abort may still be putting weights back.
    with _aborting:
        pass


def calls_so_far() -> dict[str, int]:
    return {group.group_name: calls_made(group) for group in groups()}


def progress(calls_before_cell: dict[str, int]) -> dict[str, int] | None:
    """How many collectives this rank has begun in this cell, in each process group. None after `abort`.

    Ranks that differ after an error can never meet again. Totals would not do, since sends count too.
    """
    if _is_aborted:
        return None
    return {
        f"{group.group_name} {_distributed().get_process_group_ranks(group)}": abs(
            calls_made(group) - calls_before_cell.get(group.group_name, 0)
        )
        for group in groups()
    }


def call_at(frame: FrameType) -> str:
    """A token that stays the same only while the thread stays in one collective call. Empty outside any."""
    filename, function = frame.f_code.co_filename, frame.f_code.co_name
    is_collective = (
        "/torch/distributed/" in filename
        or filename.endswith("/nn/parallel/distributed.py")
        or function == "_wait_until"
    )
    is_collective |= any(caller.f_code.co_name in _WAITS_FOR_GPU for caller, _ in traceback.walk_stack(frame))
    # DDP waits inside the backward pass, and NCCL's collectives block whoever next waits for the GPU.
    waits_indirectly = (
        _is_running() and "/torch/" in filename and function in ("_engine_run_backward", "backward", "synchronize")
    )
    return f"{id(frame)}:{frame.f_lasti}:{sum(map(calls_made, groups()))}" if is_collective or waits_indirectly else ""


def abort() -> None:
    """From another thread: makes every collective that waits on or in this rank fail."""
    with _aborting:
        _abort()


def _abort() -> None:
    global _is_aborted, _was_nccl_aborted
    backends = {group: _distributed().get_backend_config(group) for group in groups()}
    has_nccl = any("nccl" in names for names in backends.values())
    _is_aborted, _was_nccl_aborted = _is_aborted or bool(backends), _was_nccl_aborted or has_nccl
    for group in (group for group in backends if "gloo" in backends[group] and group.size() > 1):
        # gloo cannot abort, but it closes all its connections when any wait times out. So this wait is meant to fail.
        with contextlib.suppress(Exception):
            nothing = [sys.modules["torch"].zeros(1, device="cpu")]
            group.recv(nothing, (group.rank() + 1) % group.size(), _UNUSED_TAG).wait(timedelta(milliseconds=10))
    if has_nccl:
        nccl.abort()


def advice(values: dict[str, Any], only_stale: bool = False) -> list[str]:
    """What to do with each model that depends on the process group, once the group is lost."""
    found = ((name, value, _advice_for(value)) for name, value in list(values.items()))
    return [
        text.format(name=name) for name, value, text in found if text and (not only_stale or value in _stale_models)
    ]


def _advice_for(value: Any) -> str:
    if instance_of(value, "torch.nn.parallel", "DistributedDataParallel"):
        return "`{name}` holds the lost process group. Wrap it again: {name} = DistributedDataParallel({name}.module)"
    if has_class_named(value, "FSDPModule"):
        return (
            "`{name}` is sharded over the lost process group. To keep its weights, build and shard a new model, then:\n"
            "    {name}.reshard()\n"
            "    for new, old in zip(new_model.parameters(), {name}.parameters()):\n"
            "        new.data.to_local().copy_(old.data.to_local())"
        )
    return ""


def discard() -> None:
    """Forgets a lost process group, so that a new one can start."""
    global _is_aborted, _was_nccl_aborted
    abort()
    _stale_models.update(value for value in vars(sys.modules["__main__"]).values() if _advice_for(value))
    if _is_running():
        _distributed().destroy_process_group()
    _is_aborted = _was_nccl_aborted = False
    gc.collect()
