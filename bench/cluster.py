"""What a Slurm node costs, on the tests' two-node cluster. It needs root, so it runs only when it is named."""

from __future__ import annotations

from collections.abc import Iterator

import psutil

from tests.support.kernel import Kernel
from tests.support.slurm import Slurm

from .measure import Result, in_turn, timed


def cluster(rounds: int) -> Iterator[Result]:
    slurm = Slurm()
    try:
        slurm.start()
        with Kernel(environment=slurm.environment, prefix=slurm.prefix) as kernel:
            kernel.ok("data = bytearray(256 << 20)")
            cells = {
                "1 node": "%%distributed nodes=1 nprocs=1\npass",
                "2 nodes": "%%distributed nodes=2 nprocs=1\npass",
                "2 nodes, 256 MiB each": "%%distributed nodes=2 nprocs=1\nassert len(data) == 256 << 20",
            }

            def sample(code: str) -> float:
                slurm.wait_until_idle()
                return timed(kernel, code)

            samples = in_turn(rounds, {name: lambda _, code=code: sample(code) for name, code in cells.items()})  # type: ignore[misc]
            yield Result("a cell in a new Slurm job", samples)
            kernel.ok("%%distributed nodes=2 nprocs=1 group=g\npass")
            agent = psutil.Process(kernel.rank_pids()[0]).parent()
            yield Result("resident memory", {"a node's agent": [agent.memory_info().rss / 1e6]}, "MB")
    finally:
        slurm.stop()
