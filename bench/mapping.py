"""`map` on two ranks, beside an even split by hand, ipyparallel's balanced map and Ray Data."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from .measure import OURS, Result, in_turn, new_kernel, sampler
from .peer_kernels import for_ray, ipyparallel

GROUP = "%%distributed nprocs=2 group=g\n"
# A sleep stands for a GPU's work, and leaves the two cores to whoever shares the rows out.
UNEVEN = """
import numpy
costs = numpy.linspace(0.001, 0.01, 800)
def work(batch):
    __import__("time").sleep(float(batch.sum()))
    return batch * 2
"""
_PERFECT_SECONDS = 800 * 0.0055 / 2
RAY = """
import ray
ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
def with_ray():
    rows = ray.data.from_numpy(numpy.array_split(costs, 200))
    assert len(rows.map_batches(lambda batch: {"data": work(batch["data"])}, batch_size=4).take_all()) == 800
"""


def uneven_rows(rounds: int) -> Iterator[Result]:
    with new_kernel() as ours, ipyparallel() as engines, for_ray() as ray:
        ours.ok(f"{UNEVEN}import xeus_distributed as xd")
        engines.ok(UNEVEN)
        ray.ok(UNEVEN + RAY)
        contenders = {
            OURS: sampler(ours, f"{GROUP}assert len(xd.map(work, costs, batch_size=4)) == 800"),
            "halves by hand": sampler(ours, f"{GROUP}work(numpy.array_split(costs, 2)[rank]);"),
            "ipyparallel": sampler(engines, "client.load_balanced_view().map_sync(work, numpy.split(costs, 200));"),
            "Ray Data": sampler(ray, "with_ray()"),
        }
        samples = in_turn(min(rounds, 3), contenders) | {"a perfect balance": [_PERFECT_SECONDS]}
        ray.ok("ray.shutdown()")
    targets = dict.fromkeys(list(contenders)[1:], 1.0) | {"a perfect balance": 1 / 1.05}
    yield Result("800 rows whose cost rises tenfold", samples, targets=targets)


def many_rows(rounds: int) -> Iterator[Result]:
    with new_kernel() as kernel:
        kernel.ok("import numpy, xeus_distributed as xd")
        for count in (100_000, 1_000_000):
            code = (
                f"{GROUP}assert len(xd.map(lambda batch: batch + 1, numpy.arange({count}), batch_size=64)) == {count}"
            )
            times = in_turn(min(rounds, 3), {OURS: sampler(kernel, code)})[OURS]
            yield Result(
                f"a batch of 64, of {count:,} trivial rows", {OURS: [64 * one / count for one in times]}, limit=5e-4
            )
        kernel.ok("%distributed stop")
        kernel.ok(f"{(four := '%%distributed nprocs=4 group=g')}\nnumpy, xd;")
        before = _memory_in_use()
        kernel.ok(f"{four}\nkept = xd.map(lambda rows: numpy.ones((len(rows), 1 << 17)), range(2048), 16)\nkept.sum();")
        yield Result(
            "2 GiB of results that 4 ranks hold", {OURS: [(_memory_in_use() - before) / 2**21]}, "copies", limit=1.1
        )


def _memory_in_use() -> int:
    """In KiB, for the whole machine, without the cache of files."""
    lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0] in ("AnonPages:", "Shmem:"))
