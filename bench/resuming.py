"""What `resume=on` costs a run that is never broken, and how long going on takes."""

from __future__ import annotations

import functools
import shutil
import time
from collections.abc import Iterator
from typing import Any

from .measure import OURS, Result, in_turn, new_kernel, timed

WITHOUT = "without resume=on"
SET_UP = """
import time, torch, torch._dynamo, torchvision
torch.manual_seed(0)
model = torchvision.models.resnet18(num_classes=10)
optimizer = torch.optim.AdamW(model.parameters())
rows = torch.utils.data.TensorDataset(torch.randn(320, 3, 32, 32), torch.randint(10, (320,)))
loader = torch.utils.data.DataLoader(rows, 32, shuffle=True)
in_steps = []
"""
# The steps' own time is taken off, since on a shared machine it varies by far more than what is measured here.
TRAINING = """
for epoch in range(EPOCHS):
    for x, y in loader:
        began_at = time.perf_counter()
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        in_steps.append(time.perf_counter() - began_at)
"""


def _cell(options: str, epochs: int) -> str:
    return f"%%distributed split=on {options}{TRAINING}".replace("EPOCHS", str(epochs))


def _percent_beside_steps(options: str, _round: int) -> float:
    with new_kernel() as kernel:
        kernel.ok(SET_UP)
        seconds = timed(kernel, _cell(options, 100))
        return 100 * (seconds / float(kernel.value("sum(in_steps)")) - 1)


def resume_overhead(rounds: int) -> Iterator[Result]:
    contenders = {OURS: "resume=on", WITHOUT: ""}
    samples = in_turn(
        min(rounds, 3), {who: functools.partial(_percent_beside_steps, one) for who, one in contenders.items()}, False
    )
    added = [ours - theirs for ours, theirs in zip(samples[OURS], samples[WITHOUT], strict=True)]
    yield Result("1,000 steps of ResNet-18: the time that resume=on adds", {OURS: added}, "%", limit=2)


def _time_to_go_on(kernel: Any, epochs: int, _round: int) -> float:
    """Until the first step, which the cell fails at, of a run that had been stopped in its last epoch."""
    shutil.rmtree(kernel.state / "xeus-distributed", ignore_errors=True)
    last_steps = f"assert len(in_steps) < {10 * epochs - 5} and not os.path.exists('stops')\n        began_at ="
    cell = _cell("resume=on autosave=0.001", epochs).replace("began_at =", last_steps, 1)
    for is_timed in (False, True):
        kernel.restart()
        kernel.ok(f"import os\n{SET_UP}")
        (kernel.folder / "stops").touch() if is_timed else (kernel.folder / "stops").unlink(missing_ok=True)
        began_at = time.perf_counter()
        kernel.start(cell).until(lambda shown: shown.idle, 600)
    if kernel.value("len(in_steps)") < 10 * epochs - 10:
        raise RuntimeError("the run did not go on from its last epoch")
    return time.perf_counter() - began_at


def going_on(rounds: int) -> Iterator[Result]:
    with new_kernel() as kernel:
        measures = {str(epochs): functools.partial(_time_to_go_on, kernel, epochs) for epochs in (2, 20)}
        for epochs, seconds in in_turn(min(rounds, 3), measures, warm_up=False).items():
            yield Result(f"going on with ResNet-18 and AdamW, in epoch {epochs}", {OURS: seconds})
