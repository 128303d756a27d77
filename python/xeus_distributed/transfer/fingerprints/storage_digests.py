"""A digest of a torch storage, which is computed where the storage is and is the same on every device."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from typing import Any

from ... import _core

Digest = tuple[int, int, bytes]
"""The size, the sum over the whole words, and the bytes after them."""

_ODD_FACTOR = 0x5851F42D4C957F2D
_WORDS_AT_ONCE = 1 << 20
_remembered: contextvars.ContextVar[dict[int, tuple[Any, Digest]]] = contextvars.ContextVar("digests")


@contextlib.contextmanager
def remembered() -> Iterator[None]:
    """For a block in which no storage changes: each is read only once."""
    token = _remembered.set({})
    try:
        yield
    finally:
        _remembered.reset(token)


def of(storage: Any) -> Digest:
    known = _remembered.get({})
    if id(storage) not in known:
        known[id(storage)] = storage, _on_cpu(storage) if storage.device.type == "cpu" else on_its_device(storage)
    return known[id(storage)][1]


def bytes_in(storage: Any) -> Any:
    """A tensor of the storage's bytes."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _on_cpu(storage: Any) -> Digest:
    start, size = storage.data_ptr(), storage.nbytes()
    return size, _core.sum_of_words(start, size), _core.read_memory(start + size - size % 8, size % 8)


def on_its_device(storage: Any) -> Digest:
    """The core's `sum_of_words` in torch's operations, a few megabytes at a time, since the GPU may be nearly full."""
    torch, data, size = sys.modules["torch"], bytes_in(storage), storage.nbytes()
    words = data[: size - size % 8].view(torch.int64)
    total = words[:0].sum()
    for start in range(0, len(words), _WORDS_AT_ONCE):
        part = words[start : start + _WORDS_AT_ONCE]
        part = torch.arange(start, start + len(part), device=part.device) * _ODD_FACTOR + part
        for factor in (_ODD_FACTOR, _ODD_FACTOR, 1):
            part = (part ^ ((part >> 32) & 0xFFFFFFFF)) * factor
        total = total + part.sum()
    return size, int(total) % 2**64, bytes(data[size - size % 8 :].tolist())
