"""Uses the installed wheel in ipykernel and in terminal IPython. tools/try-packages runs it, without pytest."""

import os
import re
import subprocess
import sys
from pathlib import Path

from jupyter_client.manager import start_new_kernel

CELLS = [
    """
import dataclasses, multiprocessing
SCALE = 21
@dataclasses.dataclass
class Score:
    value: int
def score(number: int) -> Score:
    return Score(number * SCALE)
""",
    """%%distributed nprocs=2 gather=scores
import inspect
assert "value: int" in inspect.getsource(Score)
with multiprocessing.Pool(1) as pool:
    [scores] = pool.map(score, [rank + 1])
print("hello from", rank)
display(scores)
""",
    """
with multiprocessing.Pool(1) as pool:
    assert pool.map(score, [1, 2]) == scores == [Score(21), Score(42)]
print("all", "correct")
""",
    "%%distributed nprocs=2 group=g\nscore(None) if rank else None",
    "%%distributed nprocs=2\nx = = 1",
    "%distributed check",
]
TRAINING = [
    "import torch\nmodel = torch.nn.Linear(1, 1)",
    """%%distributed nprocs=2 init=gloo background=train pull=model
wrapped, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
for _ in range(100):
    optimizer.zero_grad()
    (wrapped(torch.tensor([rank * 1.0])) - 3 * rank).square().sum().backward()
    optimizer.step()
""",
    "%distributed attach train",
    "%%distributed nprocs=2\nprint('slope', round(model.weight.item()))",
]
EXPECTED = [
    "[rank 0] hello from 0",
    "[rank 1] Score(value=42)",
    "all correct",
    "return Score(number * SCALE)",
    "rank 1 failed: TypeError",
    "x = = 1",
    "The check passed",
]
if "--train" in sys.argv:
    CELLS += TRAINING
    EXPECTED.append("[rank 1] slope 3")


def in_ipykernel():
    os.environ["JUPYTER_DATA_DIR"] = os.path.abspath("jupyter")
    subprocess.run([Path(sys.executable).with_name("xeus-distributed"), "register"], check=True)
    manager, client = start_new_kernel(kernel_name="xdistributed")
    shown = []
    try:
        replies = [
            client.execute_interactive(
                cell, stop_on_error=False, timeout=60, output_hook=lambda message: shown.append(message)
            )
            for cell in CELLS
        ]
    finally:
        manager.shutdown_kernel()
    contents = [message["content"] for message in shown]
    text = "".join(
        one.get("text") or one.get("data", {}).get("text/plain") or "\n".join(one.get("traceback", []))
        for one in contents
    )
    assert [name for reply in replies if (name := reply["content"].get("ename"))] == ["RankError", "SyntaxError"], text
    return text


def in_terminal():
    os.makedirs("ipython", exist_ok=True)
    program = f"for cell in {CELLS!r}: get_ipython().run_cell(cell, store_history=True)"
    command = [
        sys.executable,
        "-m",
        "IPython",
        f"--ipython-dir={os.path.abspath('ipython')}",
        "--ext=xeus_distributed",
        "-c",
        program,
    ]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=120).stdout


if __name__ == "__main__":
    for front_end in (in_ipykernel, in_terminal):
        text = re.sub(r"\x1b\[[0-9;]*m", "", front_end())
        assert "without NVML" not in text
        assert [line for line in EXPECTED if line not in text] == [], text
        print(f"{front_end.__name__} works on Python {sys.version.split()[0]}")
