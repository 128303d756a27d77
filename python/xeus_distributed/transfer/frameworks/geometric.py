"""torch_geometric puts generated functions on each layer's class. Their modules exist only in this process."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any

from ...common.installed import is_generated_file
from .. import rebuild

_METHODS = ("propagate", "edge_updater")
_HELPERS = ("collect", "edge_collect")


def reduce(value: Any, _pickler: Any) -> Any:
    """The receiver gets the general method, and generates its own as a layer is made or unpickled."""
    if type(value) is not FunctionType or value.__name__ not in _METHODS + _HELPERS:
        return NotImplemented
    if not is_generated_file(value.__code__.co_filename, value.__globals__.get("__name__", "")):
        return NotImplemented
    if value.__name__ in _HELPERS:
        # Only the generated methods call these.
        return rebuild.same, (None,)
    return getattr, (sys.modules["torch_geometric.nn"].MessagePassing, value.__name__)
