"""Every example runs, and each checks its own result."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from ..support.gpus import GPUS

ROOT = Path(__file__).parents[2]


@pytest.mark.example
@pytest.mark.parametrize("notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(notebook, tmp_path):
    if notebook.stem == "fsdp" and metadata.version("torch").startswith(("2.4.", "2.5.")) and not GPUS:
        pytest.skip("before torch 2.6, fully_shard needs a GPU")
    command = [sys.executable, ROOT / "tools" / "run_notebook.py", notebook]
    variables = {**os.environ, "XDG_STATE_HOME": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    # Two notices depend on the machine: that ranks share one GPU, and the error while a slow save goes on.
    said = re.sub(
        r"\[distributed\] (resume=on: there is no earlier|shared |nothing was shared|\d+% ran whole).*",
        "",
        result.stderr,
    )
    notices = re.findall(
        r"\[distributed\] (?!.*share them|ranks? [\d-]+ failed: .*\nTraceback).*",
        said,
    )
    assert len(notices) == {"restarts": 1, "background": 1, "embeddings": 2}.get(notebook.stem, 0), notices
    if notebook.stem == "embeddings":
        assert "KeyboardInterrupt" in result.stderr and "1 of 600 items failed: 123" in result.stderr
        assert "took over 599 of its 600" in notices[1]
    if notebook.stem == "qlora_ddp":
        assert "purple otters juggle" in result.stdout and "green walruses knit" in result.stdout
    if notebook.stem == "lora_fine_tune":
        assert "always says purple otters juggle at dawn" in result.stdout
    if "split=on" in notebook.read_text():
        assert re.search(r"\[distributed\] shared `.* [89]\d% of the arithmetic", result.stderr), result.stderr
    if notebook.stem == "restarts":
        assert "died of SIGKILL" in result.stderr and "resuming at step 20" in result.stdout
    if notebook.stem == "lost_kernel":
        assert "Bound `optimizer`" in result.stdout and " lost " in result.stdout
    if notebook.stem == "quickstart":
        assert "[rank 0] test accuracy" in result.stdout and "[rank 1] test accuracy" in result.stdout
    if notebook.stem == "interactive_group":
        assert "rank 1 failed: NameError" in result.stderr
