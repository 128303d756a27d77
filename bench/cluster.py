"""What other machines cost, on the tests' clusters. It needs root, so it runs only when it is named."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import psutil

from tests.support.clusters import Ray, Slurm, Ssh
from tests.support.kernel import wait_until
from tests.support.network import Network

from .measure import Result, in_turn, timed

_MIB = 32


def cluster(rounds: int) -> Iterator[Result]:
    samples: dict[str, list[float]] = {}
    for kind, name in ((Ssh, "ssh"), (Slurm, "Slurm"), (Ray, "Ray")):
        with Network() as network, (nodes := kind(network)).kernel() as kernel:
            kernel.ok(f"%distributed config {nodes.options} nprocs=1 gpus=none")
            samples |= in_turn(rounds, {name: functools.partial(_new_job, nodes, kernel)})
            kernel.ok("%%distributed group=g\npass")
            memory = psutil.Process(kernel.rank_pids()[0]).parent().memory_info().rss
    yield Result("an empty cell in a new job on 2 nodes", samples)
    yield Result("resident memory", {"a node's agent": [memory / 1e6]}, "MB")


def _new_job(nodes: Any, kernel: Any, _round: int) -> float:
    wait_until(nodes.is_idle, 30)
    return timed(kernel, "%%distributed\npass")


def passing_on(rounds: int) -> Iterator[Result]:
    names = [f"node{index}" for index in range(16)]
    times: dict[str, list[float]] = {}
    copies: dict[str, list[float]] = {}
    with Network(names) as network, Ssh(network).kernel() as kernel, contextlib.ExitStack() as limits:
        for machine in (network.notebook, *network.nodes):
            limits.enter_context(machine.limited_to("200mbit"))
        for count, is_apart in ((2, False), (8, False), (16, False), (16, True)):
            for node in network.nodes if is_apart else ():
                limits.enter_context(node.dropping(f"ip saddr != {network.notebook.address}"))
            cell = f"%%distributed hosts={','.join(names[:count])} nprocs=1 group=g\nassert len(data) == {{}}"
            kernel.ok("%distributed stop\nimport random\ndata = b''")
            kernel.ok(cell.format(0))
            name = f"{count} nodes{' that cannot reach each other' if is_apart else ''}"
            times[name], copies[name] = [], []
            for _ in range(1 if is_apart else min(rounds, 3)):
                kernel.ok(f"data = random.randbytes({_MIB} << 20)")
                before = network.notebook.bytes_sent()
                times[name].append(timed(kernel, cell.format(_MIB << 20)))
                copies[name].append((network.notebook.bytes_sent() - before) / (_MIB << 20))
    yield Result(f"{_MIB} MiB to every node, on 200 Mbit links", times)
    yield Result("what the notebook's machine sent for that", copies, "copies")
