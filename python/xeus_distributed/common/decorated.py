"""Sees through what `xeus_distributed.distributed` makes of a function."""

from __future__ import annotations

import os
from types import FunctionType
from typing import Any


def is_plain_call() -> bool:
    """Inside a rank, such a function launches nothing."""
    return "XEUS_DISTRIBUTED_GPUS" in os.environ


def users_function_in(function: Any) -> Any:
    """Anything but such a function comes back as it is."""
    is_ours = type(function) is FunctionType and function.__globals__.get("__name__") == "xeus_distributed.decorator"
    return getattr(function, "__wrapped__", function) if is_ours else function
