"""Many small tensors and one large model, to a group's rank and back, beside the plainest way to copy them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from .measure import OURS, Result, in_turn, new_kernel, timed

GROUP = "%%distributed nprocs=1 group=g"


def _after(kernel: Any, preparation: list[str], code: str, _round: int) -> float:
    for cell in preparation:
        kernel.ok(cell)
    return timed(kernel, code)


def _there_and_back(rounds: int, make: str, peer: str, peers_way: str) -> dict[str, list[float]]:
    with new_kernel() as kernel:
        kernel.ok("import numpy, pickle, torch")
        kernel.ok(f"{GROUP}\nimport torch")
        # Some virtual machines take seconds to fetch memory that they have handed back to their host.
        touch = "numpy.ones(4 << 30, 'u1');"
        steps = {
            "send": ([f"{GROUP}\nglobals().pop('value', None);", f"value = {make}", touch], f"{GROUP}\nvalue;"),
            "unchanged": ([], f"{GROUP}\nvalue;"),
            "pull": ([f"{GROUP}\nmade = {make}", "made = None", touch], f"{GROUP} pull=made\npass"),
            peer: (["copy = None", touch], f"copy = {peers_way}"),
        }
        return in_turn(min(rounds, 3), {name: functools.partial(_after, kernel, *step) for name, step in steps.items()})


def small_tensors(rounds: int) -> Iterator[Result]:
    make = "{number: torch.ones(8) for number in range(20_000)}"
    times = _there_and_back(rounds, make, "pickle", "pickle.loads(pickle.dumps(value))")
    for work, target in (("send", 4), ("pull", 4), ("unchanged", 20)):
        samples = {OURS: times[work], "pickle, there and back": times["pickle"]}
        yield Result(f"20,000 small tensors: {work}", samples, targets={"pickle, there and back": target})


def large_model(rounds: int) -> Iterator[Result]:
    make = "torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(16)))"
    times = _there_and_back(rounds, make, "copy", "[one.detach().clone() for one in value.parameters()]")
    for work in ("send", "pull"):
        samples = {OURS: times[work], "one plain copy": times["copy"]}
        yield Result(f"a 1 GiB model in a group: {work}", samples, targets={"one plain copy": round(1 / 1.5, 2)})
