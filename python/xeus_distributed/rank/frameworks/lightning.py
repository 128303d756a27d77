"""Lightning: its devices follow the ranks, and its progress bar works through a pipe."""

from __future__ import annotations

import functools
import re
import threading
from typing import Any

from ... import _core
from ...common import place
from ...common.private_names import relied_on
from .. import link
from ..diagnosis import stack_dumps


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
            _choose_devices(self)
        original(self)

    connector._set_devices_flag_if_auto_passed = set_devices


@relied_on("Lightning", "each rank may train alone; check the world size")
def _choose_devices(connector: Any) -> None:
    if connector._devices_flag == "auto":
        connector._devices_flag = place.local_world_size
    devices, strategy = connector._devices_flag, connector._strategy_flag
    # The notebook, fork and spawn strategies start processes of their own, and the ranks are those processes already.
    if place.world_size > 1 and isinstance(strategy, str):
        connector._strategy_flag = re.sub("^ddp_(notebook|fork|spawn)", "ddp", strategy)
    elif place.world_size > 1 and getattr(strategy, "_start_method", "popen") != "popen":
        strategy._start_method = "popen"
    if connector._num_nodes_flag == 1 and devices == place.local_world_size:
        connector._num_nodes_flag = place.world_size // place.local_world_size
    if place.local_world_size > 1 and (devices in (1, "1") or (isinstance(devices, list) and len(devices) == 1)):
        link.notice(
            f"Lightning was given one device, so the {place.world_size} ranks do not train together; "
            "leave devices= out for one job"
        )


def patch_signals(module: Any) -> None:
    """Lightning's teardown resets the handler of every signal, and so takes faulthandler's away."""
    original = module._SignalConnector.teardown

    @functools.wraps(original)
    def teardown(self: Any) -> None:
        original(self)
        if link.is_rank() and threading.current_thread() is threading.main_thread():
            stack_dumps.arm()
            _core.catch_termination(-1)

    module._SignalConnector.teardown = teardown


def patch_progress_bar(module: Any) -> None:
    """rich draws nothing until the end unless it has a terminal."""
    module._RICH_AVAILABLE = False
