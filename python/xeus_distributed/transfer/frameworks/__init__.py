"""How each framework's values are pickled, with one module for each. None is imported before its framework is."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Sequence, Set
from importlib import import_module
from typing import Any

# torch is last, since the others know some of its modules and optimizers better.
_REDUCERS = {
    "numpy": "numpy",
    "pandas": "pandas",
    "datasets": "datasets",
    "jax": "jax",
    "keras": "keras",
    "accelerate": "accelerate",
    "transformers": "transformers",
    "lightning": "lightning",
    "lightning_fabric": "lightning",
    "torch": "torch",
}
_CHECKERS = {"optuna"}


def in_use() -> list[Any]:
    """The modules that know how to send the values of a loaded framework."""
    return [
        import_module(f"{__name__}.{name}")
        for name in dict.fromkeys(name for one, name in _REDUCERS.items() if one in sys.modules)
    ]


def reducers() -> list[Callable[[Any, Any], Any]]:
    """Each takes a value and the pickler, and returns what `reducer_override` would."""
    return [module.reduce for module in in_use()]


def reducers_by_type() -> dict[type, Callable[[Any, Any], Any]]:
    """For the exact types that come in thousands, and that nothing else in the pickler has a say in."""
    return {kind: reduce for module in in_use() for kind, reduce in getattr(module, "BY_TYPE", {}).items()}


def scans_by_type() -> dict[type, Callable[[list[Any], Any], list[Any]]]:
    """Each takes all the values of its type and the scanner, and returns those that it did not deal with."""
    return {kind: scan for module in in_use() for kind, scan in getattr(module, "SCANNED_TOGETHER", {}).items()}


def check_sent(packages: Set[str], findings: Sequence[Any], attributes: Set[str]) -> None:
    """Lets each of the `packages` warn of values that pickle well, and yet cannot work as copies."""
    for package in _CHECKERS & packages:
        import_module(f"{__name__}.{package}").check_sent(findings, attributes)


def refuse_launcher_object(value: Any) -> None:
    """Its process count was fixed when it was made, so every rank would train alone."""
    raise pickle.PicklingError(
        f"a {type(value).__name__} belongs to the process that made it; create it inside the distributed cell"
    )
