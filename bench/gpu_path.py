"""What only a GPU would show, on the stand-in device that queues its work."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.support.cuda_starter import kernel_with_quantiser
from tests.support.gpus import kernel_with_fake_gpus

from .first_run import IMPORTS, TRAIN, forks
from .measure import OURS, Result, in_turn, sampler

# The device and the loader each take 50 ms for a step, and sleep, so that the cores are no limit.
_LOOP = """
import time, torch, torch.distributed as dist
torch.cuda.set_device(int(__import__("os").environ["LOCAL_RANK"]))
dist.is_initialized() or dist.init_process_group("nccl")
weight = torch.nn.Parameter(torch.zeros(8).cuda())
optimizer = torch.optim.SGD([weight], 0.1)
for step in range(63):
    began_at = time.perf_counter() if step <= 3 else began_at
    time.sleep(0.05)
    torch.cuda.fake.enqueue(lambda: time.sleep(0.045))
    weight.grad = torch.ones_like(weight)
    dist.all_reduce(weight.grad)
    optimizer.step()
torch.cuda.synchronize()
print("speed", 60 / (time.perf_counter() - began_at))
"""


def _speed(kernel: Any, cell: str) -> float:
    return min(map(float, re.findall(r"speed ([\d.]+)", kernel.ok(cell).out)))


def queued_steps(rounds: int) -> Iterator[Result]:
    with kernel_with_fake_gpus(2, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo") as kernel:
        (kernel.folder / "loop.py").write_text(_LOOP)
        script = "!python -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 loop.py"
        contenders = {
            OURS: lambda _: _speed(kernel, f"%%distributed nprocs=2 init=nccl{_LOOP}"),
            "!torchrun": lambda _: _speed(kernel, script),
        }
        samples = in_turn(rounds, contenders, warm_up=False)
    yield Result("steps on a queueing device, with a slow loader", samples, "steps/s", {"!torchrun": 0.97})


def beside_quantiser(rounds: int) -> Iterator[Result]:
    """A fork of the notebook could not use its GPU here, so the fork is of a notebook without that package."""
    on_cpu = "import torch\ntorch.cuda.is_available = lambda: False\ntrain()"
    with (
        tempfile.TemporaryDirectory() as folder,
        kernel_with_quantiser(Path(folder), OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo") as kernel,
        forks() as fork,
    ):
        kernel.ok(f"import quantiser\n{IMPORTS}{TRAIN}")
        cell = f"%%distributed nprocs=2\nimport quantiser\n{on_cpu}"
        samples = in_turn(rounds, {OURS: sampler(kernel, cell), "a fork": fork})
    yield Result("the Trainer job again, after an import that starts CUDA", samples, targets={"a fork": 1})
