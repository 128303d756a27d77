"""Samples, and the rows that they become."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tests.support.kernel import Kernel

OURS = "xeus-distributed"
# Everyone gets one thread a rank, as torchrun gives, and the CPU.
VARIABLES = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


@dataclass
class Result:
    work: str
    samples: dict[str, list[float]]
    unit: str = "s"
    targets: dict[str, float] = field(default_factory=dict)
    """For a peer, the least that our advantage over it should be."""
    limit: float | None = None
    """The most that our median should be."""

    def median(self, name: str) -> float:
        return statistics.median(self.samples[name])

    def advantage(self, peer: str) -> float:
        ratio = self.median(peer) / self.median(OURS)
        return 1 / ratio if self.unit.endswith("/s") else ratio

    def rows(self) -> list[str]:
        rows: list[str] = []
        for name, values in self.samples.items():
            spread = f"{self.format(min(values))} to {self.format(max(values))}" if len(values) > 1 else ""
            ratio = f"{self.advantage(name):.3g}x" if name != OURS and OURS in self.samples else ""
            target = ""
            if name in self.targets:
                target = (
                    f"{self.targets[name]:g}x: {'met' if self.advantage(name) >= self.targets[name] else '**missed**'}"
                )
            elif self.limit is not None and not ratio:
                target = f"under {self.format(self.limit)}: {'met' if self.median(name) < self.limit else '**missed**'}"
            rows.append(
                f"| {'' if rows else self.work} | {name} | {self.format(self.median(name))} | {spread} | "
                f"{ratio} | {target} |"
            )
        return rows

    def format(self, value: float) -> str:
        if self.unit == "s" and value < 0.9995:
            return f"{value * 1000:.3g} ms"
        return f"{value:.0f} {self.unit}" if value >= 1000 else f"{value:.3g} {self.unit}"


def timed(kernel: Any, code: str, is_right: Callable[[Any], bool] = lambda cell: cell.status == "ok") -> float:
    """From the request to the idle status."""
    start = time.perf_counter()
    cell = kernel.start(code).until(lambda cell: cell.idle, 600)
    seconds = time.perf_counter() - start
    if not is_right(cell.finish()):
        raise RuntimeError(f"wrong result from\n{code}\n{cell.text[-2000:]}")
    kernel.cells.clear()
    return seconds


def sampler(kernel: Any, code: str, after: Sequence[str] = ()) -> Callable[[int], float]:
    """Times the code, `after` cells that are not timed."""

    def sample(_round: int) -> float:
        for cell in after:
            kernel.ok(cell)
        return timed(kernel, code)

    return sample


def in_turn(
    rounds: int, contenders: Mapping[str, Callable[[int], float]], warm_up: bool = True
) -> dict[str, list[float]]:
    """One sample of each in every round, so that the machine's drift falls on all alike. Round 0 only warms caches."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for round_number in range(not warm_up, rounds + 1):
        for name, sample in contenders.items():
            samples[name].append(sample(round_number))
    return {name: values[-rounds:] for name, values in samples.items()}


def new_kernel(name: str = "xdistributed", **options: Any) -> Any:
    return Kernel(name, VARIABLES, **options)
