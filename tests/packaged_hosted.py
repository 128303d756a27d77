"""Uses the installed wheel as a hosted notebook does: a split cell, a save and a resume, each in a new ipykernel.

tools/try-packages runs it, without pytest.
"""

import re
import sys
from importlib import metadata

from jupyter_client.manager import start_new_kernel

ABOVE = """
import torch
torch.manual_seed(0)
rows = torch.randn(64, 8)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
def train():
    for step in range(20):
        optimizer.zero_grad()
        model(rows).square().mean().backward()
        optimizer.step()
"""
SPLIT = "%%distributed split=always nprocs=2 store=runs {}\ntrain()"
SAVE = "%%distributed nprocs=2 store=runs\ntrain()\nprint('weights', model[0].weight.sum().item())\n1 / 0"
SHOW = "print('weights', model[0].weight.sum().item())"


def session(*cells):
    manager, client = start_new_kernel(kernel_name="python3")
    shown = []
    try:
        for cell in ("%load_ext xeus_distributed", ABOVE, *cells):
            client.execute_interactive(
                cell, stop_on_error=False, timeout=120, output_hook=lambda message: shown.append(message["content"])
            )
    finally:
        manager.shutdown_kernel(now=True)
    return "".join(one.get("text") or "\n".join(one.get("traceback", [])) for one in shown)


def weights_in(text):
    found = re.findall(r"weights (-?\d+\.\d+)", text)
    assert found, text
    return found[-1]


if __name__ == "__main__":
    unbroken = session(SPLIT.format(""), SHOW)
    assert "100% of the arithmetic" in unbroken, unbroken
    stopped = session(SPLIT.format("resume=on stop_after=1e-9"), SHOW)
    resumed = session(SPLIT.format("resume=on"), SHOW)
    assert "going on from step 1" in resumed, resumed
    assert weights_in(resumed) == weights_in(unbroken) != weights_in(stopped), resumed
    failed = session(SAVE)
    recovered = session("%distributed config store=runs", "%distributed recover", SHOW)
    assert weights_in(recovered) == weights_in(failed), recovered
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("ipython", "ipykernel", "torch"))
    print(f"A split cell, a save and a resume work on Python {sys.version.split()[0]}, {versions}")
