"""A two-step `Trainer` job on fresh ranks, at the moments that people run one, beside a fork of the notebook."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator

from .measure import OURS, Result, in_turn, new_kernel, timed
from .peer_kernels import ipykernel

IMPORTS = "import torch\nfrom transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments\n"
TRAIN = """
def train():
    model, tokens = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2)), torch.arange(8)
    arguments = TrainingArguments("out", max_steps=2, use_cpu=True, report_to=[], save_strategy="no")
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64)
    assert trainer.train().global_step == 2 and arguments.world_size == 2
"""
_WORK_FOR_30_S = """
import time
block, steps, end = torch.ones(128, 128), 0, time.monotonic() + 30
while time.monotonic() < end:
    block @ block if rank < busy else time.sleep(0.1)
    steps += 1
speed = steps / 30
"""
_PAUSE = 20


def first_run(rounds: int) -> Iterator[Result]:
    ours: dict[str, list[float]] = {"first run": [], "after a new variable": [], "through the user's module": []}
    forks = []
    for _ in range(min(rounds, 3)):
        for work, cells in {
            "first run": ["%distributed config nprocs=2", IMPORTS + TRAIN],
            "through the user's module": ["%distributed config nprocs=2", "from mine import train"],
        }.items():
            with new_kernel() as kernel:
                (kernel.folder / "mine.py").write_text(IMPORTS + TRAIN)
                steps = {work: cells} | ({"after a new variable": ["%env NEW=1"]} if work == "first run" else {})
                for name, plain_cells in steps.items():
                    for code in plain_cells:
                        kernel.ok(code)
                    time.sleep(_PAUSE)
                    ours[name].append(timed(kernel, "%%distributed\ntrain()"))
        with ipykernel() as kernel:
            kernel.ok(f"from accelerate import debug_launcher\n{IMPORTS}{TRAIN}")
            forks.append(timed(kernel, "debug_launcher(train)"))
    for work, samples in ours.items():
        yield Result(f"a Trainer job: {work}", {OURS: samples, "a fork": forks}, targets={"a fork": 1})


def after_a_long_cell(rounds: int) -> Iterator[Result]:
    """The long cell keeps both cores busy, or leaves one spare, as training on GPUs does."""
    with new_kernel() as ours, ipykernel() as theirs:
        theirs.ok(f"from accelerate import debug_launcher\n{IMPORTS}{TRAIN}")
        ours.ok(IMPORTS + TRAIN)
        for work, busy in (("one core", 1), ("both cores", 2)):
            reruns: list[float] = []

            def speed(standby: str, _round: int, busy: int = busy, reruns: list[float] = reruns) -> float:
                ours.ok("%distributed stop")
                ours.ok(f"%%distributed nprocs=2 standby={standby} pull=speed\ntrain()\nbusy = {busy}{_WORK_FOR_30_S}")
                if standby == "on":
                    reruns.append(timed(ours, "%%distributed nprocs=2\ntrain()"))
                return float(ours.value("speed"))

            contenders = {OURS: functools.partial(speed, "on"), "standby=off": functools.partial(speed, "off")}
            speeds = in_turn(min(rounds, 3), contenders, warm_up=False)
            forks = [timed(theirs, "debug_launcher(train)") for _ in reruns]
            title = f"a Trainer job straight after a 30 s cell on {work}"
            yield Result(title, {OURS: reruns, "a fork": forks}, targets={"a fork": 1})
            yield Result("the speed of that cell", speeds, "steps/s", targets={"standby=off": 0.98})
