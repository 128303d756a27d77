"""One module for each framework's traps. None is imported before its framework is."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ..import_hooks import when_imported

_PATCHES = {
    "torch.distributed.rendezvous": "collectives.patch_rendezvous",
    "accelerate.state": "accelerate.patch_state",
    "accelerate.accelerator": "accelerate.patch_accelerator",
    "keras.src.backend.torch.core": "keras.patch_device",
    "keras.src.backend.torch.trainer": "keras.patch_fit",
    "jax._src.distributed": "jax.patch_initialize",
    "tqdm.std": "tqdm.patch_cursor",
    "tqdm.notebook": "tqdm.patch_widget",
    **dict.fromkeys(["lightning.fabric.connector", "lightning_fabric.connector"], "lightning.patch_fabric"),
    **{
        f"{package}.trainer.connectors.{module}": f"lightning.{patch}"
        for package in ("lightning.pytorch", "pytorch_lightning")
        for module, patch in (
            ("accelerator_connector", "patch_trainer"),
            ("callback_connector", "patch_progress_bar"),
            ("signal_connector", "patch_signals"),
        )
    },
}
_REDUCERS = {
    "numpy": "numpy",
    "torch": "torch",
    "keras": "keras",
    "accelerate": "accelerate",
    "transformers.training_args": "transformers",
    "lightning": "lightning",
    "pytorch_lightning": "lightning",
}


def _adapter(name: str) -> Any:
    return import_module(f"{__name__}.{name}")


def install() -> None:
    """For ranks only: the notebook's frameworks are never changed."""
    for module, patch in _PATCHES.items():
        when_imported(module, functools.partial(_apply, patch))


def _apply(patch: str, module: Any) -> None:
    adapter, _, function = patch.partition(".")
    try:
        getattr(_adapter(adapter), function)(module)
    except AttributeError as error:
        # Patches reach into private parts, and a release that moves one must not break the import.
        from ..rank import link

        link.notice(
            f"this version of {module.__name__.partition('.')[0]} is not one that the adapter knows "
            f"({error}); check the world size yourself"
        )


def reducers() -> list[Callable[[Any, Any], Any]]:
    """Each takes a value and the pickler, and returns what `reducer_override` would."""
    return [
        _adapter(adapter).reduce
        for adapter in dict.fromkeys(adapter for module, adapter in _REDUCERS.items() if module in sys.modules)
    ]


def loaded_collectives() -> Any:
    """The `collectives` adapter if torch.distributed is in use, else None."""
    # An attribute, and not sys.modules, where it appears while another thread is still importing it.
    return globals().get("collectives")


def check_cell() -> None:
    if "jax" in sys.modules:
        _adapter("jax").warn_if_alone()


def instance_of(value: Any, module: str, name: str) -> bool:
    """Without importing the module, and without asking the value, whose `__class__` may be a proxy's."""
    cls = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return cls is not None and cls in type(value).__mro__


def refuse_launcher_object(value: Any) -> None:
    """Its process count was fixed when it was made, so every rank would train alone."""
    import pickle

    raise pickle.PicklingError(
        f"a {type(value).__name__} belongs to the process that made it; create it inside the distributed cell"
    )
