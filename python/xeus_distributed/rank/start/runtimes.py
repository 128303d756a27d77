"""`init=`: selects the rank's device and starts a distributed runtime."""

from __future__ import annotations

import importlib.util
from importlib import import_module

from ...common.cell_format import package_for
from .. import frameworks


def start(init: str) -> None:
    package = package_for(init)
    if importlib.util.find_spec(package) is None:
        raise ModuleNotFoundError(f"init={init} needs {package}, which is not installed", name=package)
    import_module(package)
    if package == "torch":
        frameworks.load("collectives").start(init)
    else:
        frameworks.load(package).start()
