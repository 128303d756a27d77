"""A dataset pickles as the names of its files, which the notebook may not be able to open."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import temporary_files


def reduce(value: Any, pickler: Any) -> Any:
    tables = sys.modules.get("datasets.table")
    if not pickler.to_notebook or type(value) is not getattr(tables, "MemoryMappedTable", None):
        return NotImplemented
    is_on_other_machine = "XEUS_DISTRIBUTED_NODE_PYTHON" in os.environ
    if is_on_other_machine or temporary_files.may_vanish(value.path):
        return sys.modules["datasets.table"].InMemoryTable, (value.table,)
    return NotImplemented
