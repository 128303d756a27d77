"""`verify=on`: the ranks compare each collective through their group's store before they start it.

torch's own check wraps the process group, and that wrapper can neither be aborted nor make every call.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import inspect
import sys
import time
import traceback
import weakref
from typing import Any

from ...common.private_names import relied_on
from ...transfer import sources
from .. import link
from . import collectives

_SAME_TENSORS = (
    "allreduce_", "allreduce_coalesced_", "broadcast_", "reduce_", "_allgather_base_", "_reduce_scatter_base_",
    "allgather_into_tensor_coalesced_", "reduce_scatter_tensor_coalesced_",
)  # fmt: skip
_SAME_CALL = (
    "allgather_", "allgather_coalesced_", "gather_", "scatter_", "reduce_scatter_", "alltoall_", "alltoall_base_",
    "barrier",
)  # fmt: skip
_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}
_calls: weakref.WeakKeyDictionary[Any, collections.Counter[int]] = weakref.WeakKeyDictionary()
"""For each store of a group, the calls in each cell. A cell that failed may have left the ranks' counts apart."""


@functools.cache
def start() -> object:
    """Installs the checks, and returns torch's `Library`, which the cache keeps alive so that they stay installed.

    Every call of these operators passes the dispatch key `BackendSelect`, from C++ too.
    """
    torch = sys.modules["torch"]
    library = torch.library.Library("c10d", "IMPL")
    with relied_on("torch", "verify=on checks nothing"):
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        for name in _SAME_TENSORS + _SAME_CALL:
            check = functools.partial(_check_and_call, name, getattr(torch.ops.c10d, name).default, below)
            library.impl(name, check, "BackendSelect", with_keyset=True)
    return library


def _check_and_call(name: str, operator: Any, below: Any, keys: Any, *arguments: Any, **options: Any) -> Any:
    torch = sys.modules["torch"]
    place = next(index for index, argument in enumerate(arguments) if isinstance(argument, torch.ScriptObject))
    group = torch.distributed.ProcessGroup.unbox(arguments[place])
    if group.size() > 1 and (store := _store_of(group)) is not None:
        _compare(group, store, _describe(name, arguments, place))
    return operator.redispatch(keys & below, *arguments, **options)


def _describe(name: str, arguments: tuple[Any, ...], place_of_group: int) -> str:
    first, _, rest = name.strip("_").partition("_")
    call, tensors = "_".join(filter(None, [_NAMES.get(first, first), rest])), arguments[place_of_group - 1]
    if name not in _SAME_TENSORS:
        return call
    parts = [f"{tensor.dtype} {list(tensor.shape)}" for tensor in (tensors if isinstance(tensors, list) else [tensors])]
    offset_of_root = {"broadcast_": 1, "reduce_": 2}.get(name)
    if offset_of_root is not None:
        parts.append(f"root {arguments[place_of_group + offset_of_root]}")
    return f"{call}({', '.join(parts)})"


def _store_of(group: Any) -> Any:
    return sys.modules["torch"].distributed.distributed_c10d._world.pg_map.get(group, (None, None))[1]


def _compare(group: Any, store: Any, call: str) -> None:
    serial, counts = link.cell().serial, _calls.setdefault(store, collections.Counter())
    counts[serial] += 1
    number, own = counts[serial], group.rank()
    keys = [f"verify/{serial}/{number}/{rank}" for rank in range(group.size())]
    store.set(keys[own], f"{call}\n{_own_line()}")
    _wait_for(keys, group, store, call)
    said = [entry.decode().split("\n") for entry in store.multi_get(keys)]
    # Every rank has come to this call, so none still reads the keys of the call before.
    store.delete_key(f"verify/{serial}/{number - 1}/{own}")
    if any(theirs != call for theirs, _ in said):
        ranks = sys.modules["torch"].distributed.get_process_group_ranks(group)
        lines = (f"\n  rank {rank}: {theirs}{line}" for rank, (theirs, line) in zip(ranks, said, strict=True))
        raise RuntimeError(f"mismatch between collectives:{''.join(lines)}")


def _wait_for(keys: list[str], group: Any, store: Any, call: str) -> None:
    start = time.monotonic()
    while not store.check(keys):
        waited = time.monotonic() - start
        time.sleep(min(waited / 20, 0.05))
        if collectives.is_aborted():
            raise RuntimeError(f"{call} was not started, since the process group was aborted")
        if waited <= 2:
            continue
        for rank in range(group.size()):
            if store.check([f"verify/{link.cell().serial}/left/{rank}"]) and not store.check([keys[rank]]):
                peer = sys.modules["torch"].distributed.get_global_rank(group, rank)
                raise RuntimeError(f"rank {peer} has left the cell without calling {call}, which every rank has to")


def _own_line() -> str:
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        if label := sources.labels.get(frame.f_code.co_filename):
            return f", at {label}, line {line}"
    return ""


def leave_cell() -> None:
    # The store is gone if rank 0 is.
    with contextlib.suppress(RuntimeError):
        for group in collectives.groups():
            _store_of(group).set(f"verify/{link.cell().serial}/left/{group.rank()}", "")
