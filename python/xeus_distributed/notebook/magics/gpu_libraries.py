"""The CUDA runtime and NCCL that torch would load, for the self-test. Found without importing torch."""

from __future__ import annotations

import contextlib
import re
import sys
from importlib import metadata
from pathlib import Path

_LIBRARIES = {"XEUS_DISTRIBUTED_CUDART": "libcudart.so.*", "XEUS_DISTRIBUTED_NCCL": "libnccl.so.*"}


def of_torch() -> dict[str, str]:
    """The libraries' paths, by the self-test's variable for each. pip keeps them in separate packages, conda in lib."""
    files = _files_that_torch_requires()
    found = {}
    for variable, pattern in _LIBRARIES.items():
        candidates = [*(file for file in files if file.match(pattern)), *sorted(Path(sys.prefix, "lib").glob(pattern))]
        if candidates:
            found[variable] = str(candidates[0])
    return found


def _files_that_torch_requires() -> list[Path]:
    """The NVIDIA files that torch's requirements lead to, since several CUDA versions are often installed together."""
    packages, files = ["torch"], []
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed = metadata.distribution(package)
            required = re.findall(r"^(?:nvidia|cuda)[\w-]+", "\n".join(installed.requires or ()), re.MULTILINE)
            packages += [name for name in dict.fromkeys(required) if name not in packages]
            if package.startswith("nvidia"):
                files += [Path(str(file.locate())) for file in installed.files or ()]
    return files
