"""The machine's real NVIDIA GPUs, and kernels with made-up ones."""

import os
import shutil
import subprocess
from pathlib import Path

from .kernel import MOCKS, Kernel

_FAKES = Path(__file__).parent / "fake_gpus" / "site-packages"


def query(field):
    return subprocess.run(
        ["nvidia-smi", field, "--format=csv,noheader,nounits"], capture_output=True, text=True
    ).stdout.split()


GPUS = len([one for one in query("--query-gpu=uuid") if one.startswith("GPU-")]) if shutil.which("nvidia-smi") else 0


def kernel_with_fake_gpus(count, **more):
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_FAKES), os.environ.get("PYTHONPATH")])),
        "LD_PRELOAD": str(MOCKS / "libnvidia-ml.so.1"),
        "MOCK_GPUS": "a" * count,
        **more,
    }
    kernel = Kernel(environment=environment)
    kernel.ok("import os\nos.environ.pop('CUDA_VISIBLE_DEVICES', None)")
    return kernel
