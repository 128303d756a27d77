"""The machine's real NVIDIA GPUs."""

import shutil
import subprocess


def query(field):
    return subprocess.run(
        ["nvidia-smi", field, "--format=csv,noheader,nounits"], capture_output=True, text=True
    ).stdout.split()


GPUS = len([one for one in query("--query-gpu=uuid") if one.startswith("GPU-")]) if shutil.which("nvidia-smi") else 0
