"""A stand-in for bitsandbytes, which starts CUDA by asking for each GPU's capability as it is imported."""

import sys

from .gpus import kernel_with_fake_gpus
from .kernel import MOCKS

_SOURCE = """
import os, torch
from torch.cuda import current_device
capabilities = [torch.cuda.get_device_capability(torch.cuda.device(gpu)) for gpu in range(torch.cuda.device_count())]
name, imported_in = torch.cuda.get_device_name(current_device()), os.getpid()
"""


def kernel_with_quantiser(folder, **environment):
    """The package is `quantiser`. As with the real driver, a fork of a process that has started CUDA cannot use it."""
    packages = folder / "lib" / f"python3.{sys.version_info.minor}" / "site-packages"
    packages.mkdir(parents=True)
    (packages / "quantiser.py").write_text(_SOURCE)
    driver = {"MOCK_CUDA_NEEDS_INIT": str(MOCKS / "libcuda.so.1")}
    return kernel_with_fake_gpus(2, PYTHONUSERBASE=str(folder), **driver, **environment)
