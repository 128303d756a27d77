"""What a background job costs its ranks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from tests.support.jobs import folder_of, wait_for_state

from .measure import OURS, Result, new_kernel, timed

# Whole runs differ by several per cent, so one job takes turns with and without the hooks that count its steps.
TRAINING = """
%%distributed nprocs=2 init=gloo background=bench gather=speeds
import statistics, sys, time, torch
layers = torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 10)
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
optimizer, batch = torch.optim.SGD(net.parameters(), 0.01), torch.randn(256, 256)
module = sys.modules["torch.optim.optimizer"]
tables = module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks
ours, times = [dict(one) for one in tables], ([], [])
assert all(ours)
for step in range(4000):
    [table.clear() if step % 2 else table.update(hooks) for table, hooks in zip(tables, ours)]
    start = time.perf_counter()
    optimizer.zero_grad()
    net(batch).square().mean().backward()
    optimizer.step()
    times[step % 2].append(time.perf_counter() - start)
speeds = [1 / statistics.median(one) for one in times]
"""
STEPPING = """
%%distributed nprocs=2 background=bench
import time, xeus_distributed
while True:
    time.sleep(0.001)
    xeus_distributed.report()
"""
FLOOD = """
%%distributed nprocs=1 {} gather=speeds
import time
speeds = []
for part in range(4):
    start = time.perf_counter()
    for _ in range(2_000_000):
        print("x" * 127)
    speeds.append(256 / (time.perf_counter() - start))
"""


def _speeds(kernel: Any, code: str) -> list[float]:
    kernel.ok(code)
    kernel.start("%distributed attach bench").finish(600)
    return kernel.value("speeds[0]")


def background(rounds: int) -> Iterator[Result]:
    with new_kernel() as kernel:
        counted, plain = zip(*(_speeds(kernel, TRAINING) for _ in range(rounds)), strict=True)
        samples = {OURS: list(counted), "without counting steps": list(plain)}
        yield Result("DDP in the background", samples, "steps/s", targets={"without counting steps": 0.99})

        kernel.ok(STEPPING)
        yield Result(
            "an empty into= cell", {OURS: [timed(kernel, "%%distributed into=bench\npass") for _ in range(50)]}
        )
        kernel.ok("%distributed stop bench")

        kernel.start(FLOOD.format("")).finish(600)
        in_a_cell = kernel.value("speeds[0]")
        kernel.ok(FLOOD.format("background=bench"))
        # A new kernel has no panel, so nobody reads the job.
        kernel.restart()
        wait_for_state(kernel, "bench", "done", 600)
        stored = sum(path.stat().st_size for path in folder_of(kernel, "bench").iterdir()) / (1 << 20)
        kernel.start("%distributed attach bench").finish(600)
        first, *rest = kernel.value("speeds[0]")
        parts = {
            "in the background, up to the cap": [first],
            "in the background, past the cap": rest,
            "in a cell": in_a_cell,
        }
        yield Result("1 GB of printed lines", parts, "MB/s")
        yield Result("stored of that", {OURS: [stored]}, "MiB", limit=256.1)
