"""A memory-mapped array is its file: it is opened again, not copied."""

from __future__ import annotations

import mmap
import os
from typing import Any

from . import instance_of


def reduce(value: Any, _pickler: Any) -> Any:
    # A slice has the whole array's offset, and mode "c" may hold changes that the file does not.
    if not instance_of(value, "numpy", "memmap") or not isinstance(value.base, mmap.mmap) or value.mode == "c":
        return NotImplemented
    if not value.filename or not os.path.exists(value.filename):
        return NotImplemented
    mode = "r" if value.mode == "r" else "r+"
    return type(value), (value.filename, value.dtype, mode, value.offset, value.shape, "F" if value.flags.fnc else "C")
