"""A hundred trials that import torch, two at a time. It takes minutes, so there is one round."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from .measure import OURS, Result, new_kernel, timed
from .peer_kernels import ipykernel, with_peers

TRIALS = 100
TRIAL = "import torch\nscore = int(torch.tensor(item) * 2)"
WITH_TORCHRUN = """
import subprocess
from concurrent.futures import ThreadPoolExecutor
def run(item):
    return int(subprocess.check_output(["torchrun", "--nproc-per-node=1", "--master-port=0", "trial.py", str(item)]))
with ThreadPoolExecutor(2) as slots:
    print(sum(slots.map(run, items)))
"""
RAY = """
import ray
from ray import tune
ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
def trial(config):
    import torch
    return {"score": int(torch.tensor(config["item"]) * 2)}
def sweep(reuse):
    results = tune.Tuner(
        trial,
        param_space={"item": tune.grid_search(list(items))},
        tune_config=tune.TuneConfig(reuse_actors=reuse),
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
        samples[OURS] = _timed(kernel, cell, "print(sum(score))")
    with ipykernel() as kernel:
        (kernel.folder / "trial.py").write_text(f"import sys\nitem = int(sys.argv[1])\n{TRIAL}\nprint(score)")
        samples["a torchrun for each"] = _timed(kernel, WITH_TORCHRUN)
    # Ray's sockets need a shorter path than the kernel's temp folder. Without a token, it would store one in ~/.ray.
    with with_peers(RAY_USAGE_STATS_ENABLED="0", RAY_TMPDIR="/tmp", RAY_AUTH_TOKEN=os.urandom(32).hex()) as kernel:
        kernel.ok(RAY)
        samples["Ray Tune"] = _timed(kernel, "sweep(reuse=False)")
        samples["Ray Tune, reusing its processes"] = _timed(kernel, "sweep(reuse=True)")
        kernel.ok("ray.shutdown()")
    yield Result(f"{TRIALS} trials that import torch, on 2 slots", samples, targets={"a torchrun for each": 3})
