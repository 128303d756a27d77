"""Calls of a `@distributed` function, on fresh ranks and on a group."""

from __future__ import annotations

from collections.abc import Iterator

from .measure import OURS, Result, in_turn, new_kernel, sampler, timed

WORK = """
import torch
def work(*_):
    return torch.ones(2).sum().item()
"""
_CALLS = 50


def calls(rounds: int) -> Iterator[Result]:
    with new_kernel() as kernel:
        (kernel.folder / "spawned.py").write_text(WORK)
        kernel.ok(f"{WORK}import spawned\nfrom xeus_distributed import distributed")
        kernel.ok("fresh, kept = distributed(nprocs=2)(work), distributed(nprocs=2, group='g')(work)\nfresh(), kept()")
        samples = {
            OURS: [timed(kernel, f"for _ in range({_CALLS}): assert fresh() == 2") / _CALLS],
            "mp.spawn": [timed(kernel, "torch.multiprocessing.spawn(spawned.work, nprocs=2)") for _ in range(3)],
        }
        yield Result(f"each of {_CALLS} calls on 2 fresh ranks", samples, limit=0.15)
        contenders = {OURS: sampler(kernel, "kept();"), "an empty cell": sampler(kernel, "%%distributed group=g\npass")}
        yield Result("a call on a group", in_turn(10 * rounds, contenders), targets={"an empty cell": 1 / 1.5})
