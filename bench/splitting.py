"""`split=on` beside hand-written DDP under torchrun, and beside the plain cell."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

from .measure import OURS, Result, in_turn, new_kernel, timed
from .peer_kernels import torchrun

DDP, PLAIN = "DDP under torchrun", "the plain cell"
STEPS, WARM_UP = 12, 3
COMMON = """
import time, torch, torch._dynamo
import torch.nn.functional as F
torch.manual_seed(0)
"""
LLAMA = """
from transformers import LlamaConfig, LlamaForCausalLM
model = LlamaForCausalLM(LlamaConfig(
    vocab_size=2000, hidden_size=256, intermediate_size=688, num_hidden_layers=6, num_attention_heads=4))
batch = [torch.randint(2000, (16, 128))]
loss_of = lambda model, tokens: model(input_ids=tokens, labels=tokens).loss
"""
MODELS = {
    "ResNet-18, 64 images of 64 px": """
import timm
model = timm.create_model("resnet18", num_classes=10)
batch = [torch.randn(64, 3, 64, 64), torch.randint(10, (64,))]
loss_of = lambda model, images, labels: F.cross_entropy(model(images), labels)
""",
    "a 6-layer Llama, 16 rows of 128 tokens": LLAMA,
    "its LoRA": f"""{LLAMA}
from peft import LoraConfig, get_peft_model
model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
""",
}
AS_DDP = """
torch.distributed.init_process_group("gloo")
batch = [part.chunk(2)[torch.distributed.get_rank()] for part in batch]
model = torch.nn.parallel.DistributedDataParallel(model)
"""
LOOP = """
optimizer, ends = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-4), []
for step in range(steps):
    optimizer.zero_grad()
    loss_of(model, *batch).backward()
    optimizer.step()
    ends.append(time.perf_counter())
print("speed", (len(ends) - warm_up) / (ends[-1] - ends[warm_up - 1]))
"""
SPLIT = "%%distributed split=on nprocs=2"
LARGE_VOCABULARY = """
from transformers import LlamaConfig, LlamaForCausalLM
model = LlamaForCausalLM(LlamaConfig(
    vocab_size=32000, hidden_size=256, intermediate_size=688, num_hidden_layers=6, num_attention_heads=4))
"""
TRAINER = f"""{COMMON}{LARGE_VOCABULARY}
from transformers import Trainer, TrainerCallback, TrainingArguments
class Timing(TrainerCallback):
    def on_step_end(self, *_, **__):
        ends.append(time.perf_counter())
rows, ends = [dict(input_ids=row, labels=row) for row in torch.randint(32000, (200, 128))], []
arguments = TrainingArguments(
    "out", per_device_train_batch_size=batch, gradient_accumulation_steps=accumulation, max_steps={STEPS},
    save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True, ddp_find_unused_parameters=False)
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Timing()])
"""
TRAIN = f"""
trainer.train()
print(f"speed {{(len(ends) - {WARM_UP}) / (ends[-1] - ends[{WARM_UP - 1}])}} ")
"""
TINY = """
model = torch.nn.Sequential(torch.nn.Linear(20, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
batch, steps, warm_up = [torch.randn(32, 20), torch.randint(2, (32,))], 5000, 1
loss_of = lambda model, rows, labels: F.cross_entropy(model(rows), labels)
"""
SMALL_BATCHES = """
import timm
model, steps, warm_up = timm.create_model("resnet18", num_classes=10), 3, 1
batch = [torch.randn(32, 3, 32, 32), torch.randint(10, (32,))]
loss_of = lambda model, images, labels: F.cross_entropy(model(images), labels)
"""


def _speed_in(text: str) -> float:
    return float(re.findall(r"speed ([\d.]+)", text)[0])


def _require_shared(kernel: Any) -> None:
    if (shared := kernel.value("__import__('xeus_distributed').last_run().shared")) < 0.5:
        raise RuntimeError(f"only {shared:.0%} was shared")


def split_speed(rounds: int) -> Iterator[Result]:
    """Steps after the third, so without the first check."""
    for name, model in MODELS.items():
        setup = f"{COMMON}{model}steps, warm_up = {STEPS}, {WARM_UP}\n"
        with new_kernel() as kernel:
            kernel.ok(setup)

            def split(_round: int, kernel: Any = kernel) -> float:
                speed = _speed_in(kernel.ok(SPLIT + LOOP).out)
                _require_shared(kernel)
                return speed

            def ddp(_round: int, kernel: Any = kernel, script: str = setup + AS_DDP + LOOP) -> float:
                return _speed_in(kernel.ok(torchrun(kernel, script)).out)

            samples = in_turn(rounds, {OURS: split, DDP: ddp}, warm_up=False)
            samples[PLAIN] = [_speed_in(kernel.ok(f"steps = {WARM_UP + 4}{LOOP}").out)]
        yield Result(f"Split over 2: {name}", samples, "steps/s", {DDP: 0.9})


def split_trainers(rounds: int) -> Iterator[Result]:
    """Steps after the third, as for `split_speed`. Under torchrun, each rank has half of the batch or accumulation."""
    for batch, accumulation, target in ((8, 1, 0.9), (1, 8, 0.85)):
        halved = f"batch, accumulation = {max(1, batch // 2)}, {max(1, accumulation // 2)}\n"
        with new_kernel() as kernel:

            def split(_round: int, kernel: Any = kernel, sizes: tuple[int, int] = (batch, accumulation)) -> float:
                kernel.ok(f"batch, accumulation = {sizes}\n{TRAINER}")
                speed = _speed_in(kernel.ok(SPLIT + TRAIN).out)
                _require_shared(kernel)
                return speed

            def ddp(_round: int, kernel: Any = kernel, script: str = halved + TRAINER + TRAIN) -> float:
                return _speed_in(kernel.ok(torchrun(kernel, script)).out)

            samples = in_turn(rounds, {OURS: split, DDP: ddp}, warm_up=False)
        work = f"Split over 2: Trainer, a batch of {batch} with {accumulation} accumulation steps"
        yield Result(work, samples, "steps/s", {DDP: target})


def split_generate(rounds: int) -> Iterator[Result]:
    """Two ranks that hold the model already, and exchange nothing, show what the machine allows."""
    with new_kernel() as kernel:
        kernel.ok(f"{COMMON}{LARGE_VOCABULARY}prompts = torch.randint(3, 32000, (128, 32))\nmodel.eval();")
        generate = "model.generate(rows, attention_mask=torch.ones_like(rows), max_new_tokens=48, do_sample=False);"
        halves = "%%distributed nprocs=2 group=halves\nrows = prompts.chunk(2)[rank]"
        for batches, targets in ((8, {PLAIN: 1.6}), (1, {})):
            loop = f"\nfor _ in range({batches}):\n    {generate}"
            cells = {OURS: f"{SPLIT}\nrows = prompts", PLAIN: "rows = prompts", "halves in a group": halves}
            turns = {who: partial(_time, kernel, start + loop) for who, start in cells.items()}
            work = f"Split over 2: generate, 48 tokens for {batches} x 128 prompts"
            yield Result(work, in_turn(rounds, turns), targets=targets)


def _time(kernel: Any, cell: str, _round: int) -> float:
    return timed(kernel, cell)


def split_overhead(rounds: int) -> Iterator[Result]:
    with new_kernel() as kernel:
        kernel.ok(COMMON + TINY)
        cells = {OURS: lambda _: timed(kernel, SPLIT + LOOP), PLAIN: lambda _: timed(kernel, LOOP)}
        yield Result(
            "Split: 5,000 steps of a model too small to gain", in_turn(rounds, cells), targets={PLAIN: 1 / 1.1}
        )
        kernel.ok(SMALL_BATCHES)
        samples: dict[str, list[float]] = {"the first step": [], "the first shared step": []}
        for _ in range(rounds + 1):
            kernel.ok("began_at = time.perf_counter()")
            kernel.ok("%%distributed split=always nprocs=2" + LOOP)
            samples["the first shared step"].append(kernel.value("ends[0] - began_at"))
            kernel.ok("began_at = time.perf_counter()")
            kernel.ok(SPLIT + LOOP)
            samples["the first step"].append(kernel.value("ends[0] - began_at"))
        for what, limit in zip(samples, (1, None), strict=True):
            yield Result(f"Split: until {what} of ResNet-18 has ended", {OURS: samples[what][1:]}, limit=limit)


def _peak_of(model: str, line: str, steps: int) -> tuple[float, float]:
    """In MiB, the kernel's peak and the size of the trainable weights. Accumulating holds the most gradients."""
    with new_kernel() as kernel:
        kernel.ok(f"{COMMON}{model}steps, warm_up = {steps}, 1")
        kernel.start(line + LOOP.replace("zero_grad()", "zero_grad(set_to_none=False)")).finish(600)
        if line:
            _require_shared(kernel)
        peak = kernel.value("__import__('resource').getrusage(0).ru_maxrss")
        return peak / 1024, kernel.value("sum(one.nbytes for one in model.parameters() if one.requires_grad)") / 2**20


def split_memory(_rounds: int) -> Iterator[Result]:
    for name, model in list(MODELS.items())[:2]:
        plain, gradients = _peak_of(model, "", 5)
        samples = {f"split, {steps} steps": [_peak_of(model, SPLIT, steps)[0]] for steps in (5, 50)}
        yield Result(f"Split: the notebook's peak memory, {name}", samples, "MiB", limit=1.1 * plain + gradients)
        yield Result("", {PLAIN: [plain]}, "MiB")
