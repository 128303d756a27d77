"""The imports that a standby rank runs before it has a cell."""

from __future__ import annotations

import os
import sys

from ... import _core
from ...common.installed import is_installed_file
from ...transfer.frameworks import in_use
from ...transfer.frameworks.jax import has_computed
from ...transfer.garbage import collection_paused
from .. import ending, frameworks, link, messages
from . import low_priority


def run(command: list[str]) -> None:
    """Where the imports did more than a waiting rank may, the process starts again without them."""
    wanted = os.environ.pop("XEUS_DISTRIBUTED_IMPORTS", "").split()
    busy_folder = os.environ.pop("XEUS_DISTRIBUTED_BUSY_FOLDER", "")
    if not wanted:
        return
    before = set(sys.modules)
    try:
        with low_priority.while_busy(busy_folder), collection_paused():
            imported = [entry for entry in wanted if _import(entry)]
        holds_a_device = _holds_a_device()
    except BaseException:
        # The cell will meet the same error, and report it with its own line.
        imported = None
    files = (
        vars(module).get("__file__")
        for name, module in list(sys.modules.items())
        if name not in before and hasattr(module, "__dict__")
    )
    has_users_code = any(
        isinstance(file, str) and os.path.isabs(file) and not is_installed_file(file) for file in files
    )
    if imported is None or has_users_code or holds_a_device:
        link.send(messages.ImportsFailed())
        low_priority.restore()
        os.execv(command[0], command)
    # The cell would otherwise spend time on importing these modules as it unpickles its values.
    in_use()
    from ...state import generators, loggers, settings, warning_filters  # noqa: F401

    frameworks.shorten_exit()
    ending.freeze()
    link.send(messages.Ready(imported))


def _holds_a_device() -> bool:
    """Once JAX has computed, it holds any TPU, and can no longer join other ranks."""
    return _core.holds_cuda_context() or ("jax" in sys.modules and has_computed())


def _import(entry: str) -> bool:
    """Runs "module" or "module:name", and says whether that loaded anything."""
    module, _, name = entry.partition(":")
    count = len(sys.modules)
    loaded = __import__(module, fromlist=[name] if name else [])
    if name and name != "*":
        getattr(loaded, name)
    return len(sys.modules) != count
