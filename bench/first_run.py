"""Cells on fresh ranks, at the moments that people run them, beside a fork of the notebook."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

from tests.support.kernel import is_rank, is_template, wait_until

from .measure import OURS, Result, in_turn, new_kernel, sampler, timed
from .peer_kernels import ipykernel

NAMES = "GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments"
IMPORTS = f"import torch\nfrom transformers import {NAMES}\n"
TRAIN = """
def train():
    model, tokens = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2)), torch.arange(8)
    arguments = TrainingArguments("out", max_steps=2, use_cpu=True, report_to=[], save_strategy="no")
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64)
    assert trainer.train().global_step == 2 and arguments.world_size == 2
"""
_AS_ATTRIBUTES = f"{NAMES} = (getattr(transformers, name) for name in {NAMES.split(', ')})\n"
# The notebook's plain cells, after its defaults.
STYLES = {
    "torch, then transformers": [IMPORTS + TRAIN],
    "transformers, then torch": [f"from transformers import {NAMES}\nimport torch{TRAIN}"],
    "NumPy first, a cell each": ["import numpy as np", "import torch", f"from transformers import {NAMES}{TRAIN}"],
    "NumPy last": [IMPORTS + "import numpy" + TRAIN],
    "submodules": ["from torch import nn\nimport torch.utils.data\nfrom numpy import random\n" + IMPORTS + TRAIN],
    "attributes of transformers": ["import transformers, torch\n" + _AS_ATTRIBUTES + TRAIN],
    "the user's module": ["from mine import train"],
    "NumPy, the user's module, torch": ["import numpy, mine, torch\ntrain = mine.train"],
    "with a seed between": ["import torch\ntorch.manual_seed(0)", IMPORTS + TRAIN],
    "with a new variable after": [IMPORTS + TRAIN, "%env NEW=1"],
}
_BUSY_FOR_5_S = "import time\nend = time.monotonic() + 5\nwhile time.monotonic() < end: pass"
_PAUSE = 20


@contextlib.contextmanager
def forks() -> Iterator[Callable[[int], float]]:
    with ipykernel() as kernel:
        kernel.ok(f"from accelerate import debug_launcher\n{IMPORTS}{TRAIN}")
        yield sampler(kernel, "debug_launcher(train)")


def pause(kernel: Any) -> None:
    """Waits as the user would, and no longer than the templates have work."""
    end = time.monotonic() + _PAUSE
    while time.monotonic() < end:
        time.sleep(0.5)
        if kernel.ok("%distributed status").out.count("ready") == 2:
            return


def _first_job(cells: list[str], _round: int) -> float:
    with new_kernel() as kernel:
        (kernel.folder / "mine.py").write_text(IMPORTS + TRAIN)
        for code in ("%distributed config nprocs=2", *cells):
            kernel.ok(code)
        pause(kernel)
        return timed(kernel, "%%distributed\ntrain()")


def first_run(rounds: int) -> Iterator[Result]:
    with forks() as fork:
        fork(0)
        for style, cells in STYLES.items():
            samples = in_turn(rounds, {OURS: functools.partial(_first_job, cells), "a fork": fork}, warm_up=False)
            yield Result(f"a first Trainer job: {style}", samples, targets={"a fork": 1})


def reruns(rounds: int) -> Iterator[Result]:
    cell = "%%distributed nprocs=2\ntrain()"
    with forks() as fork, new_kernel() as kernel:
        kernel.ok(IMPORTS + TRAIN)
        after_work = sampler(kernel, cell, after=[f"{cell}\n{_BUSY_FOR_5_S}"])
        ours = {"at once": sampler(kernel, cell), "after a cell that used every core": after_work}
        times = in_turn(rounds, {**ours, "a fork": fork})
        for work in ours:
            samples = {OURS: times[work], "a fork": times["a fork"]}
            yield Result(f"the Trainer job again, {work}", samples, targets={"a fork": 1})
        memory = {OURS: [_memory_of_rank(kernel, "on")], "standby=off": [_memory_of_rank(kernel, "off")]}
        yield Result("a rank with its template and keeper", memory, "MiB", targets={"standby=off": 1 / 1.2})


def _memory_of_rank(kernel: Any, standby: str) -> float:
    """Counts each page by its share, so that what a template and its rank both have counts once."""
    kernel.ok("%distributed stop")
    kernel.ok(f"%%distributed nprocs=2 group=g standby={standby}\ntrain()")
    ours = [one for one in kernel.processes() if is_rank(one) or is_template(one) or "keeper" in one.cmdline()]
    wait_until(lambda: "importing" not in kernel.ok("%distributed status").out)
    return float(sum(one.memory_full_info().pss for one in ours)) / 2 / 2**20
