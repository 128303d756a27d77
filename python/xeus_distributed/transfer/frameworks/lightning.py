"""Lightning: values travel without their Trainer, and results without Fabric's wrappers."""

from __future__ import annotations

import sys
from typing import Any

from ...common.kinds import has_class_named, instance_of
from .. import rebuild


def reduce(value: Any, pickler: Any) -> Any:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if instance_of(value, package, "LightningDataModule") and value.trainer is not None:
            return rebuild.blank, (type(value),), {**vars(value), "trainer": None}
    if pickler.to_notebook and has_class_named(value, "_FabricModule"):
        return rebuild.same, (value.module,)
    if pickler.to_notebook and (
        has_class_named(value, "_FabricOptimizer") or has_class_named(value, "LightningOptimizer")
    ):
        return rebuild.same, (value.optimizer,)
    return NotImplemented


def unwrap_state(module: Any, state: dict[str, Any]) -> None:
    if state.get("_fabric") is not None:
        state.update(_fabric=None, _fabric_optimizers=[])
    # The module's weights arrive on the CPU.
    if has_class_named(module, "_DeviceDtypeModuleMixin") and getattr(state.get("_device"), "type", "cpu") != "cpu":
        state["_device"] = sys.modules["torch"].device("cpu")
