"""Lightning: its devices follow the ranks, and its progress bar works through a pipe."""

from __future__ import annotations

import copyreg
import functools
import threading
from typing import Any

from ..rank import link, stack_dumps
from . import instance_of, refuse_launcher_object


def reduce(value: Any, _pickler: Any) -> Any:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if instance_of(value, package, "Trainer"):
            refuse_launcher_object(value)
        if instance_of(value, package, "LightningDataModule") and value.trainer is not None:
            return vars(copyreg)["__newobj__"], (type(value),), {**vars(value), "trainer": None}
    if instance_of(value, "lightning.fabric", "Fabric"):
        refuse_launcher_object(value)
    return NotImplemented


def patch_trainer(module: Any) -> None:
    _follow_ranks(module._AcceleratorConnector)


def patch_fabric(module: Any) -> None:
    _follow_ranks(module._Connector)


def _follow_ranks(connector: Any) -> None:
    """`devices="auto"` means one device on the CPU, where every rank would train alone, and all GPUs elsewhere."""
    original = connector._set_devices_flag_if_auto_passed

    @functools.wraps(original)
    def set_devices(self: Any) -> None:
        if link.is_rank():
            if self._devices_flag == "auto":
                self._devices_flag = link.local_world_size
            if self._num_nodes_flag == 1 and self._devices_flag == link.local_world_size:
                self._num_nodes_flag = link.world_size // link.local_world_size
            devices = self._devices_flag
            if link.local_world_size > 1 and (devices in (1, "1") or (isinstance(devices, list) and len(devices) == 1)):
                link.notice(
                    f"Lightning was given one device, so the {link.world_size} ranks do not train together; "
                    "leave devices= out for one job"
                )
        original(self)

    connector._set_devices_flag_if_auto_passed = set_devices


def patch_signals(module: Any) -> None:
    """Its teardown resets the handler of every signal, and so takes faulthandler's away."""
    original = module._SignalConnector.teardown

    @functools.wraps(original)
    def teardown(self: Any) -> None:
        had_handlers = bool(self._original_handlers)
        original(self)
        if had_handlers and link.is_rank() and threading.current_thread() is threading.main_thread():
            stack_dumps.arm()

    module._SignalConnector.teardown = teardown


def patch_progress_bar(module: Any) -> None:
    """rich draws nothing until the end unless it has a terminal."""
    module._RICH_AVAILABLE = False
