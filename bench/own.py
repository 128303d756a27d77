"""Latency, memory and scaling, which have limits and no peers."""

from __future__ import annotations

import contextlib
import functools
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from tests.support.kernel import wait_until

from .measure import OURS, Result, in_turn, new_kernel, sampler, timed

MIB = 1 << 20


def latency(rounds: int) -> Iterator[Result]:
    with new_kernel() as kernel:
        cell = kernel.start(
            "%%distributed nprocs=2\n"
            "import random, time\n"
            "for _ in range(500):\n"
            "    time.sleep(random.random() / 50)\n"
            "    print(time.time())"
        )
        delays: list[float] = []
        while not cell.idle:
            seen = len(cell.messages)
            kernel.pump()
            for message in cell.messages[seen:]:
                delays += [
                    time.time() - float(line.split()[-1]) for line in message["content"].get("text", "").splitlines()
                ]
        yield Result(
            f"a line to the client, 99th percentile of {len(delays)}",
            {OURS: [statistics.quantiles(delays, n=100)[-1]]},
            limit=0.05,
        )

        crashes, interrupts = [], []
        for _ in range(rounds):
            cell = kernel.fails(
                "%%distributed nprocs=2\nimport os, time\ntime.sleep(600 * rank + 0.2)\nprint(time.time())\nos.abort()",
                "RankError",
                "SIGABRT",
            )
            crashes.append(time.time() - float(cell.out.split()[-1]))
            cell = kernel.start("%%distributed nprocs=2\nwhile True:\n    print('step', 1)").until_shown("held back")
            start = time.perf_counter()
            kernel.interrupt()
            cell.finish()
            interrupts.append(time.perf_counter() - start)
        yield Result("a rank's crash to the error", {OURS: crashes}, limit=1)
        yield Result("an interrupt in an endless flood", {OURS: interrupts}, limit=1)


def reporting(rounds: int) -> Iterator[Result]:
    code = """
        %%distributed nprocs=1 pull=cost
        import time
        from xeus_distributed import report
        start = time.perf_counter()
        for step in range(1_000_000):
            report(step, loss=1 / (1 + step), rate=0.1)
        cost = time.perf_counter() - start
    """
    mismatch = """
        %%distributed nprocs=2 init=gloo group=g
        import torch
        torch.distributed.barrier() if rank else torch.distributed.all_reduce(torch.ones(1))
    """
    costs, sizes, waits = [], [], []
    with new_kernel() as kernel:
        for _ in range(min(rounds, 3)):
            sizes.append(len(json.dumps(kernel.ok(code).saved)) / 1000)
            costs.append(kernel.value("cost"))
            kernel.ok("%distributed stop")
            kernel.ok("%%distributed nprocs=2 init=gloo group=g\npass")
            start = time.perf_counter()
            cell = kernel.start(mismatch).until_shown("will never meet")
            waits.append(time.perf_counter() - start)
            kernel.interrupt()
            cell.finish()
    yield Result("a call of report with two numbers, sending included", {OURS: costs}, "µs", limit=10)
    yield Result("the saved output of a million such calls", {OURS: sizes}, "kB", limit=200)
    yield Result("until mismatched collectives are named", {OURS: waits}, limit=10)


def _shared_memory() -> int:
    return int(psutil.virtual_memory().shared)


def _footprint(kernel: Any, code: str) -> tuple[float, float]:
    """The seconds until every rank is ready, and the MiB that the cell then adds to the machine."""
    shared = _shared_memory()
    start = time.perf_counter()
    cell = kernel.start(f"{code}\nprint('ready', world_size)\nimport time; time.sleep(600)")
    cell.until(lambda cell: cell.idle or (cell.out and cell.out.count("ready") == int(cell.out.split()[-1])), 300)
    seconds = time.perf_counter() - start
    # Each process's own pages, and shared memory once.
    added = sum(_anonymous(process) for process in kernel.processes()) + _shared_memory() - shared
    kernel.interrupt()
    if cell.finish().ename != "KeyboardInterrupt":
        raise RuntimeError(cell.text)
    return seconds, added / MIB


def _anonymous(process: Any) -> int:
    memory = process.memory_info()
    return int(memory.rss - memory.shared)


def _ends_at(step: int, cell: Any) -> bool:
    return cell.out.count(f"step {step}\n") == 2


def scaling(rounds: int) -> Iterator[Result]:
    with new_kernel() as kernel:
        kernel.ok("%distributed config standby=off\nimport numpy")
        sizes = {f"{count} ranks": count for count in (8, 64, 256)}
        starts: dict[str, list[tuple[float, float]]] = {name: [] for name in sizes}
        for name, count in list(sizes.items()) * min(rounds, 3):
            seconds, memory = _footprint(kernel, f"%%distributed nprocs={count}")
            starts[name].append((seconds / count, memory / count))
        yield Result("start without torch, for each rank", {name: [run[0] for run in starts[name]] for name in sizes})
        yield Result(
            "memory without torch, for each rank", {name: [run[1] for run in starts[name]] for name in sizes}, "MiB"
        )

        runs = {}
        for name, size in (("0.1 GiB", 2**27 // 10), ("1 GiB", 2**27)):
            kernel.ok(f"data = numpy.ones({size})")
            runs[name] = [_footprint(kernel, f"%%distributed nprocs=8\nassert data.sum() == {size}") for _ in range(2)][
                -1
            ]
        kernel.ok("del data")
        yield Result("data to 8 ranks, and summed", {name: [run[0]] for name, run in runs.items()})
        yield Result("added memory for that", {name: [run[1]] for name, run in runs.items()}, "MiB", limit=1.2 * 1024)

    with new_kernel() as kernel:
        process = psutil.Process(kernel.pid)
        before = process.memory_info().rss
        times, growth, work = {}, {}, {}
        for count in (1_000_000, 10_000_000):
            code = f"%%distributed nprocs=2\nfor step in range({count // 2}):\n    print('step', step)"
            busy = sum(process.cpu_times()[:2])
            times[f"{count:,} lines"] = [timed(kernel, code, functools.partial(_ends_at, count // 2 - 1))]
            work[f"{count:,} lines"] = [sum(process.cpu_times()[:2]) - busy]
            growth[f"{count:,} lines"] = [(process.memory_info().rss - before) / MIB]
        yield Result("a flood into the logs", times)
        yield Result("the kernel's processor time for that", work)
        yield Result("the kernel's growth after that", growth, "MiB", limit=100)


def _processor_seconds(kernel: Any) -> dict[str, float]:
    """For each thread. From the scheduler, since clock ticks are too coarse for an idle process."""
    seconds = {}
    for pid in (kernel.pid, *(process.pid for process in kernel.processes())):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError):
                seconds[thread.name] = int((thread / "schedstat").read_text().split()[0]) / 1e9
    return seconds


def beside_transformers(rounds: int) -> Iterator[Result]:
    """Finding the notebook's changes to modules takes longer the more modules there are."""
    imports = "import torch, transformers\nfrom transformers import AutoModel, Trainer\ntorch.manual_seed(0)"
    in_group = "%%distributed nprocs=2 group=g\n"
    with new_kernel() as kernel:
        kernel.ok(f"{imports}\ntorch.hub.set_dir('hub')\nsize = 1")
        kernel.ok(f"{in_group}torch.ones(size);")
        cells = {
            "a plain cell": sampler(kernel, "pass"),
            "an empty group cell after a plain cell": sampler(kernel, f"{in_group}pass", after=["pass"]),
            "an empty group cell": sampler(kernel, f"{in_group}pass"),
            "a group cell that uses torch, after a plain cell": sampler(kernel, f"{in_group}torch;", after=["pass"]),
            "a group cell that uses torch": sampler(kernel, f"{in_group}torch;"),
        }
        for work, samples in in_turn(40 * rounds, cells).items():
            yield Result(f"with transformers imported: {work}", {OURS: samples})


def idle(_rounds: int) -> Iterator[Result]:
    seconds = 10
    with new_kernel() as kernel:
        kernel.ok("%%distributed nprocs=2\nimport numpy")
        kernel.ok("%%distributed nprocs=2 group=g\nimport torch")
        wait_until(lambda: kernel.ok("%distributed status").out.count("ready") == 2)
        without_gloo = _processor_seconds(kernel).keys()
        kernel.ok("%%distributed group=g init=gloo\npass")
        before = _processor_seconds(kernel)
        time.sleep(seconds)
        shares = {
            thread: 100 * (used - before.get(thread, 0)) / seconds
            for thread, used in _processor_seconds(kernel).items()
        }
        of_gloo = sum(shares[thread] for thread in before.keys() - without_gloo if thread in shares)
        ours = sum(shares.values()) - of_gloo
        yield Result("idle: kernel, a group, templates", {OURS: [ours]}, "% of a core", limit=0.5)
        yield Result("idle: that group's process group", {"gloo's own threads": [of_gloo]}, "% of a core")
        agent = max((one for one in kernel.processes() if "local" in one.cmdline()), key=lambda one: len(one.parents()))
        yield Result("the agent's resident memory", {OURS: [agent.memory_info().rss / 1e6]}, "MB", limit=10)


def leaks(_rounds: int) -> Iterator[Result]:
    cells = [
        "%%distributed nprocs=2 gather=result\nresult = data[rank]\nprint(result)",
        *["%%distributed nprocs=2 group=g pull=result\nresult = data[:]\nprint(rank)"] * 3,
    ]
    with new_kernel() as kernel:
        kernel.ok("data = bytearray(2 << 20)")
        process = psutil.Process(kernel.pid)

        def after(count: int) -> tuple[float, int, int]:
            for index in range(count):
                timed(kernel, cells[index % len(cells)])
            return process.memory_info().rss / 1e6, process.num_fds(), process.num_threads()

        before, later = after(8), after(1000)
    yield Result("growth over 1,000 cells: memory, history included", {OURS: [later[0] - before[0]]}, "MB", limit=20)
    yield Result(
        "growth over 1,000 cells: descriptors and threads", {OURS: [sum(later[1:]) - sum(before[1:])]}, "more", limit=1
    )
