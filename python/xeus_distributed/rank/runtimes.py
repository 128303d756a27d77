"""`init=`: selects the rank's device and starts a distributed runtime."""

from __future__ import annotations

import importlib.util
from importlib import import_module

from ..cell_format import package_for


def start(init: str) -> None:
    package = package_for(init)
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f"init={init} needs {package}, which is not installed", name=package)
    import_module(package)
    if package == "torch":
        import_module("xeus_distributed.rank.frameworks.collectives").start(init)
    else:
        import_module(f"xeus_distributed.rank.frameworks.{package}").start()
