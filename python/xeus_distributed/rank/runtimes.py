"""`init=`: selects the rank's device and starts a distributed runtime."""

from __future__ import annotations

import importlib.util
from importlib import import_module

_PACKAGES = {"jax": "jax", "xla": "torch_xla"}


def start(init: str) -> None:
    package = _PACKAGES.get(init, "torch")
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f"init={init} needs {package}, which is not installed", name=package)
    import_module(package)
    if package == "torch":
        import_module("xeus_distributed.adapters.collectives").start(init)
    else:
        import_module(f"xeus_distributed.adapters.{package}").start()


def imports_for(init: str) -> list[str]:
    """What `start` imports before it does anything else. torch_xla is left out: its import can take the TPU."""
    return [] if init in ("", "xla") else [_PACKAGES.get(init, "torch")]
