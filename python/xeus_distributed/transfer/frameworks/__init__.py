"""How each framework's values are pickled. Each has a module here, which is imported only after the framework."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

# torch is last, since the other frameworks know some of torch's modules and optimizers better.
_REDUCERS = {
    "numpy": "numpy",
    "pandas": "pandas",
    "datasets": "datasets",
    "optuna": "optuna",
    "jax": "jax",
    "keras": "keras",
    "fastai": "fastai",
    "accelerate": "accelerate",
    "transformers": "transformers",
    "deepspeed": "deepspeed",
    "lightning": "lightning",
    "lightning_fabric": "lightning",
    "torch_geometric": "geometric",
    "torch": "torch",
}
_LAUNCHERS = (
    ("transformers.trainer", "Trainer"),
    ("accelerate.accelerator", "Accelerator"),
    ("lightning.pytorch", "Trainer"),
    ("pytorch_lightning", "Trainer"),
    ("lightning.fabric", "Fabric"),
    ("lightning_fabric", "Fabric"),
)


def in_use() -> list[Any]:
    """The modules that know how to send the values of a loaded framework."""
    return [
        import_module(f"{__name__}.{name}")
        for name in dict.fromkeys(name for package, name in _REDUCERS.items() if package in sys.modules)
    ]


def reducers() -> list[Callable[[Any, Any], Any]]:
    """The loaded frameworks' reducers, which take a value and the pickler, and return as `reducer_override` does."""
    return [module.reduce for module in in_use()]


def reducers_by_type() -> dict[type, Callable[[Any, Any], Any]]:
    """The reducers for the exact types that come in thousands, and that nothing else in the pickler has a say in."""
    return {kind: reduce for module in in_use() for kind, reduce in getattr(module, "BY_TYPE", {}).items()}


def scans_by_type() -> dict[type, Callable[[list[Any], Any], list[Any]]]:
    """By type, a function that takes all such values and the scanner, and returns the values that it left unscanned."""
    return {kind: scan for module in in_use() for kind, scan in getattr(module, "SCANNED_TOGETHER", {}).items()}


def launcher_classes() -> tuple[type, ...]:
    """The loaded frameworks' classes whose objects go neither to ranks nor back."""
    found = (getattr(sys.modules.get(module), "__dict__", {}).get(name) for module, name in _LAUNCHERS)
    return tuple(filter(None, found))


def launchers_among(values: Mapping[str, Any]) -> list[str]:
    classes = launcher_classes()
    return [name for name, value in list(values.items()) if type(name) is str and issubclass(type(value), classes)]


def refuse_launcher_object(value: Any) -> None:
    """Refuses a Trainer or the like: its process count was fixed when it was made, so every rank would train alone."""
    raise pickle.PicklingError(
        f"a {type(value).__name__} belongs to the process that made it; create it inside the distributed cell, "
        "or write split=on, which runs the cell in the notebook and uses every GPU"
    )
