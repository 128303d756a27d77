"""A two-step `Trainer` job, 20 s after the notebook's imports, beside a fork of a notebook that has the same."""

from __future__ import annotations

import time
from collections.abc import Iterator

from .measure import OURS, Result, new_kernel, timed

IMPORTS = "import torch\nfrom transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments\n"
TRAIN = """
def train():
    model, tokens = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2)), torch.arange(8)
    arguments = TrainingArguments("out", max_steps=2, use_cpu=True, report_to=[], save_strategy="no")
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 64)
    assert trainer.train().global_step == 2 and arguments.world_size == 2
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
        with new_kernel("ipykernel") as kernel:
            kernel.ok(f"from accelerate import debug_launcher\n{IMPORTS}{TRAIN}")
            forks.append(timed(kernel, "debug_launcher(train)"))
    for work, samples in ours.items():
        yield Result(f"a Trainer job: {work}", {OURS: samples, "a fork": forks}, targets={"a fork": 1})
