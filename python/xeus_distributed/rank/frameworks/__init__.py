"""What a rank patches in each framework. Each has a module here, which is imported only after the framework."""

from __future__ import annotations

import functools
import os
import sys
from importlib import import_module
from typing import Any, NamedTuple

from ...common.import_hooks import when_imported
from ...common.private_names import relied_on


class Patch(NamedTuple):
    """Once `module` is imported, `function` is called with it. That is "file.function", for a file in this folder."""

    module: str
    function: str
    consequence: str
    """What goes wrong without the patch."""


_TRAINS_ALONE = "each rank may train alone; check the world size"
_NO_CURVES = "what it logs is not drawn"
PATCHES = [
    Patch("torch.distributed.rendezvous", "collectives.patch_rendezvous", "a second process group may not start"),
    Patch("torch.distributed.distributed_c10d", "collectives.patch_init", "a very short cell may fail to connect"),
    Patch("torch.distributed.distributed_c10d", "collectives.patch_destroy", "destroying a gloo group may hang"),
    Patch("torch.nn.parallel.distributed", "same_batches.patch_ddp", "nothing says if ranks get the same batches"),
    Patch("torch.distributed.fsdp", "sharding.patch_fsdp", "a model from FullyShardedDataParallel cannot come back"),
    Patch("torch.distributed.optim", "sharding.patch_zero", "a ZeroRedundancyOptimizer cannot come back"),
    Patch("deepspeed.runtime.engine", "deepspeed.patch_engine", "a model from DeepSpeed cannot come back"),
    Patch("torch.cuda.graphs", "graphs.patch_capture", "capturing a CUDA graph may fail at random"),
    Patch("torch_geometric.inspector", "geometric.patch_inspector", "propagate() may refuse a cell's keywords"),
    Patch("transformers.trainer_callback", "training_logs.patch_trainer", _NO_CURVES),
    Patch("keras.callbacks", "training_logs.patch_keras", _NO_CURVES),
    *(
        Patch(
            f"{package}.trainer.connectors.logger_connector.logger_connector",
            "training_logs.patch_lightning",
            _NO_CURVES,
        )
        for package in ("lightning.pytorch", "pytorch_lightning")
    ),
    Patch("accelerate.state", "accelerate.patch_state", _TRAINS_ALONE),
    Patch("accelerate.accelerator", "accelerate.patch_accelerator", "a group cannot make a second Accelerator"),
    Patch("accelerate.launchers", "accelerate.patch_launcher", "notebook_launcher forks again in each rank"),
    Patch("keras.src.backend.config", "keras.patch_device", "every rank may use the first GPU"),
    Patch("keras.models", "keras.patch_fit", "nothing warns that fit() shares no gradients"),
    Patch("jax._src.distributed", "jax.patch_initialize", "jax.distributed.initialize() needs its addresses"),
    Patch("tqdm.std", "tqdm.patch_cursor", "nested bars leave empty lines"),
    Patch("tqdm.std", "tqdm.patch_ending", "libraries' finished bars leave lines"),
    Patch("tqdm.notebook", "tqdm.patch_widget", "notebook bars do not show"),
    *(
        Patch(f"{package}.connector", "lightning.patch_fabric", _TRAINS_ALONE)
        for package in ("lightning.fabric", "lightning_fabric")
    ),
    *(
        Patch(f"{package}.trainer.connectors.{module}", f"lightning.{function}", consequence)
        for package in ("lightning.pytorch", "pytorch_lightning")
        for module, function, consequence in (
            ("accelerator_connector", "patch_trainer", _TRAINS_ALONE),
            ("callback_connector", "patch_progress_bar", "its progress bar may show only at the end"),
            ("signal_connector", "patch_signals", "a Stop may not show where a rank was"),
        )
    ),
]


def load(name: str) -> Any:
    return import_module(f"{__name__}.{name}")


def install() -> None:
    """Arranges each patch for its module's import. Only ranks call this: the notebook's frameworks never change."""
    for patch in PATCHES:
        when_imported(patch.module, functools.partial(_apply, patch))
        when_imported(patch.module.partition(".")[0], functools.partial(_check_that_it_exists, patch))


def _apply(patch: Patch, module: Any) -> None:
    own_module, _, function = patch.function.partition(".")
    with relied_on(patch.module.partition(".")[0], patch.consequence):
        getattr(load(own_module), function)(module)


def _check_that_it_exists(patch: Patch, package: Any) -> None:
    """A module that has moved is never imported, so its patch would be left out in silence."""
    places = [os.path.join(folder, *patch.module.split(".")[1:]) for folder in getattr(package, "__path__", ())]
    if places and not any(os.path.exists(place) or os.path.exists(f"{place}.py") for place in places):
        with relied_on(package.__name__, patch.consequence):
            raise ImportError(name=patch.module)


def loaded(name: str) -> Any:
    # sys.modules would show the module while another thread is still importing it. The attribute appears afterwards.
    return globals().get(name)


def loaded_collectives() -> Any:
    """The `collectives` module if torch.distributed is in use, else None."""
    return loaded("collectives")


def shorten_exit(finalizers: list[Any]) -> None:
    """torch would spend a tenth of a short cell on unregistering its operators from a process that is ending."""
    for finalizer in finalizers:
        if (waiting := finalizer.peek()) and getattr(waiting[1], "__module__", "") == "torch.library":
            setattr(finalizer, "atexit", False)  # noqa: B010


def begin_cell(imports: list[str]) -> None:
    # With WANDB_SERVICE, a rank would join the notebook's wandb service, which does not write its run out when it ends.
    if "wandb.sdk.wandb_run" not in imports:
        os.environ.pop("WANDB_SERVICE", None)


def check_cell() -> None:
    if "jax" in sys.modules:
        load("jax").warn_if_alone()
