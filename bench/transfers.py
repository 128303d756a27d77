"""Many small tensors and one large model, to a group's rank and back, beside the plainest way to copy them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from .measure import OURS, Result, in_turn, new_kernel, sampler
from .peer_kernels import ipykernel, monarch

GROUP = "%%distributed nprocs=1 group=g"
# Some virtual machines take seconds to fetch memory that they have handed back to their host.
TOUCH = "numpy.ones(4 << 30, 'u1');"


def _there_and_back(kernel: Any, make: str) -> dict[str, Callable[[int], float]]:
    kernel.ok("import numpy, torch")
    kernel.ok(f"{GROUP}\nimport torch")
    forget = f"{GROUP}\nglobals().pop('value', None);"
    return {
        "send": sampler(kernel, f"{GROUP}\nvalue;", after=[forget, f"value = {make}", TOUCH]),
        "unchanged": sampler(kernel, f"{GROUP}\nvalue;"),
        "pull": sampler(kernel, f"{GROUP} pull=made\npass", after=[f"{GROUP}\nmade = {make}", "made = None", TOUCH]),
    }


def small_tensors(rounds: int) -> Iterator[Result]:
    peer = "pickle, there and back"
    make = "{number: torch.ones(8) for number in range(20_000)}"
    with new_kernel() as kernel, ipykernel() as plain:
        plain.ok(f"import numpy, pickle, torch\nvalue = {make}")
        pickled = sampler(plain, "copy = pickle.loads(pickle.dumps(value))", after=["copy = None", TOUCH])
        times = in_turn(rounds, {**_there_and_back(kernel, make), peer: pickled})
    for work, target in (("send", 4), ("pull", 4), ("unchanged", 20)):
        yield Result(f"20,000 small tensors: {work}", {OURS: times[work], peer: times[peer]}, targets={peer: target})


def large_model(rounds: int) -> Iterator[Result]:
    make = "torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False) for _ in range(16)))"
    with new_kernel() as kernel, monarch(1) as actors:
        actors.ok(f"import numpy, torch\nvalue = {make}")
        copy = "copy = [one.detach().clone() for one in value.parameters()]"
        others = {
            "copy": sampler(kernel, copy, after=["copy = None", TOUCH]),
            "Monarch send": sampler(
                actors, "workers.keep.call(value).get();", after=["workers.keep.call(None).get();", TOUCH]
            ),
            "Monarch pull": sampler(actors, "made = workers.give.call_one().get()", after=["made = None", TOUCH]),
        }
        times = in_turn(min(rounds, 3), _there_and_back(kernel, make) | others)
    for work in ("send", "pull"):
        samples = {OURS: times[work], "one plain copy": times["copy"], "Monarch": times[f"Monarch {work}"]}
        yield Result(f"a 1 GiB model in a group: {work}", samples, targets={"one plain copy": 0.67, "Monarch": 6})


FROZEN = """
import numpy, psutil, torch
base = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False, device="meta") for _ in range(64)))
base.to_empty(device="cpu").requires_grad_(False)
for one in base.parameters():
    one.fill_(1)
model = torch.nn.Sequential(base, torch.nn.Linear(4096, 16))
def resident():
    return psutil.Process().memory_info().rss
"""


def frozen_weights(rounds: int) -> Iterator[Result]:
    """`gather=` brings whole copies, so it shows what pulling all the weights costs."""
    with new_kernel() as kernel:
        kernel.ok(FROZEN)
        kernel.ok(f"{GROUP}\nmodel;")
        before = kernel.value("resident()")
        pull = sampler(kernel, f"{GROUP} pull=model\nmodel[1].bias.data += 1")
        ours = in_turn(min(rounds, 3), {OURS: pull, "read": sampler(kernel, f"{GROUP}\nmodel;")})
        added = 100 * (kernel.value("resident()") - before) / 2**32
        whole = sampler(kernel, f"{GROUP} gather=copy\ncopy = model", after=["copy = None", TOUCH])
        samples = {OURS: ours[OURS], **in_turn(min(rounds, 3), {"all the weights": whole}, warm_up=False)}
    yield Result("pull an adapter from beside 4 GiB of frozen weights", samples, targets={"all the weights": 10})
    yield Result("the memory that those pulls add to the kernel", {OURS: [added]}, "% of the weights", limit=5)
    yield Result("a group cell that reads that model", {OURS: ours["read"]})
