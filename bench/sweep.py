"""A hundred trials that import torch, two at a time, in one round."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .measure import OURS, Result, new_kernel, timed
from .peer_kernels import for_ray, ipykernel

TRIALS = 100
TRIAL = "import torch\nscore = int(torch.tensor(item) * 2)"
WITH_FORKS = """
import os, torch
total, running = 0, 0
for item in [*items, None, None]:
    if running == 2 or item is None:
        total, running = total + os.waitstatus_to_exitcode(os.wait()[1]), running - 1
    if item is not None:
        running += 1
        if os.fork() == 0:
            os._exit(int(torch.tensor(item) * 2))
print(total)
"""
RAY = """
import ray
from ray import tune
ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
def trial(config):
    import torch
    return {"score": int(torch.tensor(config["item"]) * 2)}
def sweep():
    results = tune.Tuner(
        trial,
        param_space={"item": tune.grid_search(list(items))},
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(verbose=0, storage_path=__import__("os").getcwd()),
    ).fit()
    print(sum(one.metrics["score"] for one in results))
"""


def _timed(kernel: Any, code: str, *checks: str) -> list[float]:
    kernel.ok(f"items = range({TRIALS})")
    total = str(2 * sum(range(TRIALS)))
    return [timed(kernel, code, lambda cell: total in cell.out + "".join(kernel.ok(one).out for one in checks))]


def sweep(_rounds: int) -> Iterator[Result]:
    samples = {}
    with new_kernel() as kernel:
        cell = f"%%distributed nprocs=2 each=items as=item gather=score\n{TRIAL}"
        samples["ours, with no templates yet"] = _timed(kernel, cell, "print(sum(score))")
        samples[OURS] = _timed(kernel, cell, "print(sum(score))")
    with ipykernel() as kernel:
        kernel.ok("import torch")
        samples["bare forks"] = _timed(kernel, WITH_FORKS)
    with for_ray() as kernel:
        kernel.ok(RAY)
        samples["Ray Tune, reusing its processes"] = _timed(kernel, "sweep()")
        kernel.ok("ray.shutdown()")
    yield Result(
        f"{TRIALS} trials that import torch, on 2 slots",
        samples,
        targets={"bare forks": 1 / 2.5, "Ray Tune, reusing its processes": 1},
    )
