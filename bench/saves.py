"""Saving and recovering a large model, what autosaves cost the training, and a store with many runs."""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import re
import shutil
import statistics
import threading
import time
from collections.abc import Iterator
from typing import Any

import psutil

from . import peers
from .measure import OURS, Result, in_turn, new_kernel, sampler, timed
from .peer_kernels import ipykernel, torchrun

MIB = 1 << 20
MODEL_MIB = 4096
DCP = "torch.distributed.checkpoint"
# The peers save first, in the same ranks. Then the cell fails, which is when we save.
SAVING = """
%%distributed nprocs=4 init=gloo standby=off autosave=off
import json, os, time, torch
import torch.distributed.checkpoint as dcp
from torch.distributed.fsdp import fully_shard
with torch.device("meta"):
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(64)))
if is_sharded:
    fully_shard(model, mesh=torch.distributed.device_mesh.init_device_mesh("cpu", (4,)))
model.to_empty(device="cpu")
with torch.no_grad():
    for place, weight in enumerate(model.parameters()):
        weight.to_local().fill_(4 * place + rank) if is_sharded else weight.fill_(4 * place)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
optimizer.step()
def now():
    torch.distributed.barrier()
    return time.time()
times = [now()]
if is_sharded or rank == 0:
    with open(f"peers/{rank}.pt", "wb") as file:
        torch.save(model.state_dict(), file)
        file.flush(), os.fsync(file.fileno())
times += [now(), now()]
dcp.save(model.state_dict(), checkpoint_id="peers/dcp")
times += [now(), now()]
with open(f"times-{rank}", "w") as file:
    json.dump(times, file)
raise ValueError("the failure")
"""
CHECK = "assert [one[0, 0].item() for one in model.parameters()] == list(range(0, 256, 4))"
LOADING_DCP = """
with torch.device("meta"):
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(64)))
dcp.load(model.to_empty(device="cpu").state_dict(), checkpoint_id="peers/dcp")
"""
# The time runs from the failure to the save's record.
MANY_PARTS = """
%%distributed nprocs=1 autosave=off
import time, torch
model = torch.nn.ParameterList(torch.randn(64) for _ in range(count))
groups = [[weight] for weight in model] if has_many_optimizers else [model.parameters()]
optimizers = [torch.optim.SGD(group, 0.1, momentum=0.9) for group in groups]
for weight in model:
    weight.grad = torch.randn(64)
for optimizer in optimizers:
    optimizer.step()
print(time.time())
raise ValueError("the failure")
"""


class _MemoryWatch(contextlib.AbstractContextManager["_MemoryWatch"]):
    """Samples the processes' private memory, and the machine's shared memory, twenty times a second."""

    def __init__(self, kernel: Any) -> None:
        self._kernel, self._is_over = kernel, threading.Event()
        self._samples: list[tuple[float, int]] = []
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()

    def _watch(self) -> None:
        while not self._is_over.is_set():
            total, kernel = psutil.virtual_memory().shared, psutil.Process(self._kernel.pid)
            for process in [kernel, *kernel.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    memory = process.memory_info()
                    total += memory.rss - memory.shared
            self._samples.append((time.time(), total))
            self._is_over.wait(0.05)

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._thread.join()

    def added_mib(self, start: float, end: float) -> float:
        before = [size for at, size in self._samples if at <= start][-1:] or [self._samples[0][1]]
        return max(0, max([size for at, size in self._samples if start < at <= end] or before) - before[0]) / MIB


def _save_and_recover(kernel: Any, is_sharded: bool) -> Iterator[tuple[str, str, float]]:
    """Yields what was measured, for whom, and the figure."""
    store, others = kernel.state / "xeus-distributed", kernel.folder / "peers"
    others.mkdir()
    kernel.ok(f"is_sharded = {is_sharded}\nimport torch, torch.distributed.checkpoint as dcp")
    with _MemoryWatch(kernel) as memory:
        timed(kernel, SAVING, lambda cell: "saved `model`" in cell.text)
    times = json.loads((kernel.folder / "times-0").read_text())
    times.append(max(one.stat().st_mtime for one in store.glob("*/saves/save.*")))
    for who, start, end in zip(("torch.save", DCP, OURS), times[::2], times[1::2], strict=True):
        yield "save", who, end - start
        yield "added memory", who, memory.added_mib(start, end)
    yield "on the disk", OURS, sum(one.stat().st_size for one in store.glob("*/saves/blobs/*")) / MIB
    for who, code in {OURS: "%distributed recover", DCP: LOADING_DCP}.items():
        with _MemoryWatch(kernel) as memory:
            yield "recover", who, timed(kernel, code)
        yield "the kernel's added memory", who, memory.added_mib(0, time.time())
        kernel.ok(CHECK)
        kernel.ok("model = optimizer = None\n%distributed recover --discard")
    for folder in (store, others):
        shutil.rmtree(folder)


def saving(rounds: int) -> Iterator[Result]:
    limits = {"added memory": 0.1, "on the disk": 1.01, "the kernel's added memory": 1.05}
    for is_sharded in (False, True):
        found: dict[str, dict[str, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
        for _ in range(min(rounds, 3)):
            with new_kernel() as kernel:
                for work, who, figure in _save_and_recover(kernel, is_sharded):
                    found[work][who].append(figure)
        for work, samples in found.items():
            title = f"a 4 GiB model on 4 ranks{', sharded' * is_sharded}: {work}"
            if work in limits:
                for who, figures in samples.items():
                    yield Result(title, {who: figures}, "MiB", limit=limits[work] * MODEL_MIB if who == OURS else None)
            else:
                yield Result(title, dict(samples), targets=dict.fromkeys(samples.keys() - {OURS}, 1))


def _time_to_save_parts(kernel: Any, count: int, has_many_optimizers: bool, _round: int) -> float:
    kernel.ok(f"count, has_many_optimizers = {count}, {has_many_optimizers}")
    cell = kernel.run(MANY_PARTS)
    if "saved `model`, " not in cell.text or (failed_at := re.search(r"\d+\.\d+", cell.out)) is None:
        raise RuntimeError(f"nothing was saved:\n{cell.text[-2000:]}")
    saved_at = max(record.stat().st_mtime for record in kernel.state.glob("xeus-distributed/*/saves/save.*"))
    return saved_at - float(failed_at[0])


def many_parts(rounds: int) -> Iterator[Result]:
    """Ten times the parts may take twelve times as long."""
    for parts, few in (("tensors", 2000), ("optimizers", 200)):
        with new_kernel() as kernel:
            measure = functools.partial(_time_to_save_parts, kernel)
            sizes = {str(count): functools.partial(measure, count, parts == "optimizers") for count in (few, 10 * few)}
            small, large = in_turn(rounds, sizes).values()
        yield Result(f"a save of {few:,} {parts}", {OURS: small})
        yield Result(f"a save of {10 * few:,} {parts}", {OURS: large}, limit=12 * statistics.median(small))


def autosaving(rounds: int) -> Iterator[Result]:
    with new_kernel() as ours, ipykernel() as theirs:
        contenders = {
            OURS: lambda _: peers.speed(ours, "%%distributed nprocs=2 standby=off autosave=0.05" + peers.TRAINING),
            "!torchrun": lambda _: peers.speed(theirs, torchrun(theirs, peers.TRAINING)),
        }
        samples = in_turn(2 * rounds, contenders, warm_up=False)
        if not list(ours.state.glob("xeus-distributed/*/saves/save.*")):
            raise RuntimeError("nothing was autosaved")
        yield Result("DDP, with an autosave every 3 s", samples, "steps/s", targets={"!torchrun": 0.98})


def many_runs(rounds: int) -> Iterator[Result]:
    with new_kernel() as kernel:
        kernel.run("%%distributed nprocs=2 pull=x\nimport xeus_distributed\nx = xeus_distributed.report(loss=1)\n1 / 0")
        (run,) = kernel.state.glob("xeus-distributed/2*")
        for number in range(999):
            shutil.copytree(run, run.with_name(f"20200101-000000-{number:04x}"))
        if kernel.ok("%distributed runs 1000").saved_text.count("failed") != 1000:
            raise RuntimeError("not all runs were listed")
        samples = in_turn(rounds, {OURS: sampler(kernel, "%distributed runs")})
        yield Result("%distributed runs, with 1,000 that have saves", samples, limit=1)
