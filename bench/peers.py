"""The work that peers can do too."""

from __future__ import annotations

import re
import subprocess
import textwrap
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import zmq
from jupyter_client.manager import KernelManager

from .measure import OURS, Result, in_turn, new_kernel, sampler, timed
from .peer_kernels import LOOPBACK_ONLY, free_port, ipykernel, ipyparallel, jupyter_distributed, monarch, torchrun

JOB = """
import torch
import torch.distributed as dist
dist.init_process_group("gloo")
value = torch.tensor([{edit}])
dist.all_reduce(value)
print(f"sum {{value.item()}}\\n", end="")
dist.destroy_process_group()
"""
LINES = 'for step in range(250_000):\n    print("step", step)'
TRAINING = """
import time, torch
torch.distributed.init_process_group("gloo")
layers = torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, batch = torch.optim.SGD(net.parameters(), 0.01), torch.randn(256, 256)
for step in range(-100, 1000):
    if step == 0:
        start = time.perf_counter()
    optimizer.zero_grad()
    (loss := net(batch).square().mean()).backward()
    optimizer.step()
print(f"steps/s {1000 / (time.perf_counter() - start)}\\n", end="")
torch.distributed.destroy_process_group()
"""


def _has_sum(edit: int) -> Callable[[Any], bool]:
    return lambda cell: cell.out.count(f"sum {2 * edit}") == 2


def job(rounds: int) -> Iterator[Result]:
    with new_kernel() as ours, new_kernel() as again, ipykernel() as theirs:
        theirs.ok("import os, torch\nfrom accelerate import notebook_launcher")

        def from_templates(edit: int) -> float:
            return timed(again, "%%distributed nprocs=2" + JOB.format(edit=edit), _has_sum(edit))

        def forked(edit: int) -> float:
            # Its forks print past the cell, so they leave their result in a file.
            body = (
                JOB.format(edit=edit)
                .replace("print(", 'print(file=open("sums", "a", 1), *[')
                .replace(', end="")', '], end="")')
            )
            (theirs.folder / "sums").write_text("")
            code = (
                f"def job():{textwrap.indent(body, '    ')}notebook_launcher(job, num_processes=2, "
                f"use_port={free_port()})"
            )
            return timed(theirs, code, lambda _: (theirs.folder / "sums").read_text().count(f"sum {2 * edit}") == 2)

        samples = in_turn(
            rounds,
            {
                "cold": lambda edit: timed(
                    ours, "%%distributed nprocs=2 standby=off" + JOB.format(edit=edit), _has_sum(edit)
                ),
                "again": from_templates,
                "!torchrun": lambda edit: timed(theirs, torchrun(theirs, JOB.format(edit=edit)), _has_sum(edit)),
                "notebook_launcher": forked,
            },
        )
    cold, standby = samples.pop("cold"), samples.pop("again")
    yield Result("the job, cold", {OURS: cold, "!torchrun": samples["!torchrun"]}, targets={"!torchrun": 2.5})
    yield Result("the job again, edited", {OURS: standby, **samples}, targets={"!torchrun": 30, "notebook_launcher": 1})


def empty_cell(rounds: int) -> Iterator[Result]:
    in_group = "%%distributed nprocs=2 group=g\npass"
    with (
        new_kernel(prefix=LOOPBACK_ONLY) as ours,
        new_kernel(prefix=LOOPBACK_ONLY) as plain,
        new_kernel("ipykernel", prefix=LOOPBACK_ONLY) as extension,
        ipyparallel() as engines,
        monarch(2) as actors,
        jupyter_distributed() as replicas,
    ):
        cells = {
            OURS: (ours, in_group),
            "as an extension of ipykernel": (extension, in_group),
            "%%px": (engines, "%%px\npass"),
            "Monarch": (actors, "workers.nothing.call().get();"),
            "jupyter-distributed": (replicas, "pass"),
            "plain": (plain, "pass"),
        }
        samples = in_turn(40 * rounds, {name: sampler(*cell) for name, cell in cells.items()})
    added = [(one - other) * 1000 for one, other in zip(samples[OURS], samples.pop("plain"), strict=True)]
    yield Result("an empty cell in a group", samples, targets={"%%px": 3, "Monarch": 1, "jupyter-distributed": 1})
    yield Result("what that adds to a plain empty cell", {OURS: added}, "ms", limit=1.5)


def large_array(rounds: int) -> Iterator[Result]:
    def is_summed(cell: Any) -> bool:
        return cell.out.count(f"{2**27}.0") == 2

    with new_kernel() as ours, ipyparallel() as theirs, monarch(2) as actors:
        for kernel in (ours, theirs, actors):
            kernel.ok("import numpy; data = numpy.ones(2**27)")
        push = (
            "client[:].push({'data': data}, block=True)\n"
            "client[:].execute('total = data.sum(); del data', block=True)\n"
            "print(*client[:].pull('total', block=True))"
        )
        contenders = {
            OURS: lambda _: timed(ours, "%%distributed nprocs=2 standby=off\nprint(data.sum())", is_summed),
            "ipyparallel": lambda _: timed(theirs, push, is_summed),
            "Monarch": lambda _: timed(actors, "print(*workers.total.call(data).get().values())", is_summed),
        }
        on_real_memory = {name: _after_touching_memory(sample) for name, sample in contenders.items()}
        targets = {"ipyparallel": 6.0, "Monarch": 6.0}
        yield Result("1 GiB to 2 ranks, and summed", in_turn(rounds, on_real_memory), targets=targets)
        yield Result("the same, on memory that was not touched first", in_turn(rounds, contenders), targets=targets)


def _after_touching_memory(sample: Callable[[int], float]) -> Callable[[int], float]:
    """Some virtual machines hand free memory back to their host, and take seconds to fetch a gigabyte of it again."""

    def touch_and_sample(round_number: int) -> float:
        numpy.ones(4 << 30, numpy.uint8)
        return sample(round_number)

    return touch_and_sample


def lines(rounds: int) -> Iterator[Result]:
    def has_all(cell: Any) -> bool:
        return cell.out.count("step") == 500_000

    with new_kernel() as ours, ipyparallel() as theirs:
        contenders = {
            OURS: lambda _: timed(ours, f"%%distributed nprocs=2 throttle=off\n{LINES}", has_all),
            "!torchrun": lambda _: timed(theirs, torchrun(theirs, LINES), has_all),
            "%%px": lambda _: timed(theirs, f"%%px --no-stream\n{LINES}", has_all),
        }
        yield Result("500,000 printed lines", in_turn(rounds, contenders), targets={"!torchrun": 5, "%%px": 5})


def speed(kernel: Any, code: str) -> float:
    """The steps a second of the slower rank, in a cell that runs `TRAINING`."""
    first, second = map(float, re.findall(r"steps/s ([\d.]+)", kernel.ok(code).out))
    return min(first, second)


def training(rounds: int) -> Iterator[Result]:
    with_curve = TRAINING.replace("    optimizer.step()\n", "    optimizer.step()\n    report(step, loss=loss)\n")
    with new_kernel() as ours, ipykernel() as theirs:
        contenders = {
            OURS: lambda _: speed(
                ours, "%%distributed nprocs=2 standby=off\nfrom xeus_distributed import report" + with_curve
            ),
            "!torchrun": lambda _: speed(theirs, torchrun(theirs, TRAINING)),
        }
        yield Result(
            "DDP training, with the panel, a curve and diagnosis",
            in_turn(2 * rounds, contenders),
            "steps/s",
            targets={"!torchrun": 0.98},
        )


def kernel_start(rounds: int) -> Iterator[Result]:
    def start(name: str) -> float:
        manager = KernelManager(kernel_name=name)
        began = time.perf_counter()
        manager.start_kernel(stderr=subprocess.DEVNULL)
        client = manager.client()
        # Or the time would be mostly that of ZeroMQ's retries, a tenth of a second apart.
        client.context.setsockopt(zmq.RECONNECT_IVL, 5)
        client.start_channels()
        status = client.execute("1", reply=True, timeout=60)["content"]["status"]
        seconds = time.perf_counter() - began
        client.stop_channels()
        manager.shutdown_kernel(now=True)
        if status != "ok":
            raise RuntimeError(f"{name} did not run its first cell")
        return seconds

    yield Result(
        "kernel start, to the first reply",
        in_turn(2 * rounds, {OURS: lambda _: start("xdistributed"), "ipykernel": lambda _: start("python3")}),
        targets={"ipykernel": 1},
    )
