"""The notebook's side: it gives each storage that it sends a key, and gets its own storage back for that key."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from ...common import notices
from ..fingerprints import storage_digests

_keys = itertools.count(1)
_current: contextvars.ContextVar[Loans] = contextvars.ContextVar("loans")


class Loans:
    """The storages that the notebook has sent to one set of ranks, by key. An unchanged one returns as its key."""

    def __init__(self, outlast_cell: bool) -> None:
        self._outlast_cell = outlast_cell
        self._given: dict[int, tuple[weakref.ref[Any], storage_digests.Digest | None]] = {}
        self._held: dict[int, Any] = {}

    def lend(self, storage: Any) -> int:
        key = next(_keys)
        self._given[key] = weakref.ref(storage), storage_digests.of(storage) if self._outlast_cell else None
        self._held[key] = storage
        return key

    def check(self) -> list[int]:
        """The keys whose storages the notebook still has as it lent them. They are kept until the cell ends."""
        for key, (reference, digest) in list(self._given.items()):
            if (storage := reference()) is None or (digest is not None and storage_digests.of(storage) != digest):
                del self._given[key]
            else:
                self._held[key] = storage
        return list(self._given)

    @contextlib.contextmanager
    def during_cell(self) -> Iterator[None]:
        """Keys count only in the block, since afterwards the notebook may change its tensors."""
        token = _current.set(self)
        try:
            with storage_digests.remembered():
                yield
        finally:
            _current.reset(token)
            self._held = {}

    def held(self, key: int) -> Any:
        return self._held.get(key)


def take_back(key: int, size: int) -> Any:
    """The notebook's own storage for the key.

    After the cell it gives a storage without contents, and `recover` looks for them among the notebook's models.
    """
    torch, loans = sys.modules["torch"], _current.get(None)
    own = None if loans is None else loans.held(key)
    return torch.empty(size, dtype=torch.uint8, device="meta").untyped_storage() if own is None else own


def to_its_gpu(storage: Any, gpu: int) -> Any:
    cuda = sys.modules["torch"].cuda
    if _current.get(None) is None or not cuda.is_initialized():
        return storage
    try:
        return storage_digests.bytes_in(storage).cuda(gpu).untyped_storage()
    except cuda.OutOfMemoryError:
        notices.say(f"GPU {gpu} has no room for all that was pulled, so some of it is on the CPU")
        return storage
