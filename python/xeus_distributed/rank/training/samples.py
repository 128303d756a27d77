"""Digests of values that are too large to be read whole at every save, such as a replay buffer."""

from __future__ import annotations

import contextlib
from typing import Any

from ... import _core
from ...transfer.graph import Graph, classes_named, tensor_classes
from . import tensors

_SAMPLED_PARTS = 64
_SAMPLED_NUMBERS = 4096


def sample_of(value: Any, graph: Graph) -> int:
    """A digest of the value's length, and of some numbers from each of some of its tensors and arrays."""
    parts = graph.instances((*tensor_classes(), *classes_named("numpy.ndarray")), [value])
    chosen = parts[:: len(parts) // _SAMPLED_PARTS + 1] + parts[-1:]
    return _core.hash_bytes(repr([len(parts), *map(_sample_of_part, chosen)]).encode())


def _sample_of_part(part: Any) -> int:
    """0 for what cannot be read, which must not cost the save."""
    with contextlib.suppress(Exception):
        if isinstance(part, tensor_classes()):
            return tensors.sample_of(part)
        # A file that is mapped would be read from all over the disk.
        if not (part.dtype.hasobject or isinstance(part, classes_named("numpy.memmap"))):
            return _core.hash_bytes(part.flat[:: part.size // _SAMPLED_NUMBERS | 1].tobytes())
    return 0
