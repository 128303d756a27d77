"""Installs the bundle in a temporary environment, tests this machine, and prints a report for a bug report.

It needs no network, and changes nothing outside its temporary folder. Arguments are passed to pytest.
"""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
import zipfile
from importlib import metadata
from pathlib import Path

LIBRARIES = ("torch", "jax", "transformers", "accelerate", "lightning", "peft", "datasets", "numpy", "cloudpickle")
TEST_TOOLS = ("xeus-distributed", "ipykernel", "nbclient", "psutil", "pytest", "pytest-timeout", "pytest-xdist")
EXAMPLES_NEED = {
    "split_resnet": ("timm", "scikit-learn"),
    "accelerate_transformers": ("accelerate", "transformers"),
    "embeddings": ("sentence-transformers", "pandas"),
    "jax_psum": ("jax",),
    "keras_ddp": ("keras",),
    "lightning_ddp": ("lightning",),
    "lightning_sweep": ("lightning",),
    "lora_fine_tune": ("accelerate", "transformers", "peft", "datasets"),
    "qlora": ("accelerate", "transformers", "peft", "datasets", "trl", "bitsandbytes"),
    "qlora_ddp": ("accelerate", "transformers", "peft", "datasets", "trl", "bitsandbytes"),
    "quickstart": ("scipy", "scikit-learn"),
    "search": ("scipy", "scikit-learn", "optuna"),
}
SELF_TEST = "%load_ext xeus_distributed\n%distributed check"
TORCH_FACTS = """
import torch
print("CUDA", torch.version.cuda, "with", torch.cuda.device_count(), "GPUs")
if torch.cuda.is_available():
    print("NCCL", torch.cuda.nccl.version())
"""
MODELS = {
    "embeddings": "sentence-transformers/all-MiniLM-L6-v2",
    "lora_fine_tune": "distilbert/distilgpt2",
    "qlora": "distilbert/distilgpt2",
    "qlora_ddp": "distilbert/distilgpt2",
}
IS_CACHED = "import huggingface_hub, sys; huggingface_hub.hf_hub_download(sys.argv[1], 'model.safetensors')"
DEADLINE = time.monotonic() + 460
"""A lent machine is often had for minutes. This leaves time for the summary within eight."""


class Installation:
    """A virtual environment that also sees this Python's packages."""

    def __init__(self, folder: Path) -> None:
        with zipfile.ZipFile(sys.argv[0]) as bundle:
            bundle.extractall(folder)
        self.folder, self.python = folder, str(folder / "venv" / "bin" / "python")
        venv.create(folder / "venv", symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        outer = [site.getusersitepackages(), *site.getsitepackages()]
        (packages / "machine.pth").write_text("".join(f"import site; site.addsitedir({one!r})\n" for one in outer))
        self.variables = {
            **os.environ,
            "PATH": f"{folder / 'venv' / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}",
            "JUPYTER_PATH": str(folder / "venv" / "share" / "jupyter"),
            "IPYTHONDIR": str(folder / "ipython"),
            "HF_HUB_OFFLINE": "1",
        }

    def run(self, *arguments: str, quiet: bool = False) -> bool:
        output = subprocess.DEVNULL if quiet else None
        command = [self.python, *arguments]
        folder = self.folder / "source"
        with subprocess.Popen(command, cwd=folder, env=self.variables, stdout=output, stderr=output) as process:
            try:
                return process.wait(max(1.0, DEADLINE - time.monotonic())) == 0
            except subprocess.TimeoutExpired:
                # pytest still reports the failures so far after an interrupt.
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
                process.kill()
                print("\nThe time ran out, and the rest of this step did not run.")
                return False

    def install(self, *packages: str, quiet: bool = False) -> bool:
        options = "--quiet", "--disable-pip-version-check", "--no-index", f"--find-links={self.folder / 'wheels'}"
        return self.run("-m", "pip", "install", *options, *packages, quiet=quiet)


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def describe_machine(installation: Installation) -> None:
    print(f"# xeus-distributed {(installation.folder / 'commit').read_text().strip()}\n\n## Machine")
    print(f"{platform.platform()}, Python {platform.python_version()}, {os.cpu_count()} cores")
    print(", ".join(f"{name} {version_of(name)}" for name in LIBRARIES))
    for name in sorted(name for name in os.environ if name.startswith(("CUDA_", "NCCL_", "TORCH_", "XLA_"))):
        print(f"{name}={os.environ[name]}")
    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv"])
    installation.run("-c", TORCH_FACTS)


def examples_left_out(installation: Installation) -> dict[str, str]:
    """Each with the reason."""
    packages = {name for names in EXAMPLES_NEED.values() for name in names}
    lacking = {name for name in packages if not installation.install(name, quiet=True)}
    reasons = {name: ", ".join(sorted(lacking.intersection(needs))) for name, needs in EXAMPLES_NEED.items()}
    for name, model in MODELS.items():
        if not reasons[name] and not installation.run("-c", IS_CACHED, model, quiet=True):
            reasons[name] = f"{model} in Hugging Face's cache"
    return {name: reason for name, reason in reasons.items() if reason}


def main(installation: Installation) -> int:
    describe_machine(installation)
    if not installation.install(*TEST_TOOLS):
        print("The bundle does not install here. It fits one version of Python: see `./run bundle`.")
        return 1
    installation.run("-m", "xeus_distributed", "register", f"--prefix={installation.folder / 'venv'}", quiet=True)
    left_out = examples_left_out(installation)
    has_gpu = installation.run("-c", "import torch; assert torch.cuda.is_available()", quiet=True)
    # One at a time, since some tests measure the GPU's memory.
    pytest = "-m", "pytest", "-n0", "-v", "-rfEs", "--tb=short", "--show-capture=no", *sys.argv[1:]
    deselected = (f"--deselect=tests/frameworks/test_notebooks.py::test_notebook[{name}]" for name in left_out)
    steps = {
        "%distributed check": ("-m", "IPython", "--no-banner", "--colors=nocolor", "-c", SELF_TEST),
        "GPU tests": (*pytest, "tests/gpus/test_real_gpus.py"),
        "Split cells": (*pytest, "tests/splitting/test_real_gpus.py"),
        "Examples": (*pytest, "tests/frameworks/test_notebooks.py", *deselected),
    }
    results = {}
    for title, arguments in steps.items():
        print(f"\n## {title}")
        start = time.monotonic()
        results[title] = installation.run(*arguments), time.monotonic() - start
    print("\n## Summary")
    for title, (passed, seconds) in results.items():
        print(f"{title}: {'passed' if passed else 'FAILED'} in {seconds:.0f} s")
    for name, reason in left_out.items():
        print(f"The example {name} did not run: it needs {reason}")
    if not has_gpu:
        print("torch sees no GPU here, so all of this ran on the CPU")
    return 0 if all(passed for passed, _ in results.values()) else 1


if __name__ == "__main__":
    # So that its own lines keep their place among the subprocesses' in a file.
    sys.stdout = open(sys.stdout.fileno(), "w", buffering=1, closefd=False)  # noqa: SIM115
    with tempfile.TemporaryDirectory(prefix="xdist-bundle-") as name:
        sys.exit(main(Installation(Path(name))))
