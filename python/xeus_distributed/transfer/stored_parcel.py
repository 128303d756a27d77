"""A parcel as blobs in a run's folder. It is written one buffer at a time, and its large buffers are mapped."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import _core
from . import parcel
from .header import Header
from .pickler import Pickler
from .regions import LARGE, Later
from .scan import TransferError

_LEAST_BLOB = 64 << 10
_STREAM_PIECE = 4 << 20


class _Stream:
    """Cuts a pickle into blobs. A large piece, such as a bytes object, is one of its own, so that ranks share it."""

    def __init__(self, put: Callable[[Any], str]) -> None:
        self._put = put
        self._waiting = bytearray()
        self.blobs: list[str] = []

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        if view.nbytes >= LARGE:
            self.flush()
            self.blobs.append(self._put(view))
            return
        self._waiting += view
        if len(self._waiting) >= _STREAM_PIECE:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self.blobs.append(self._put(self._waiting))
            self._waiting = bytearray()


def write(
    put: Callable[[Any], str],
    values: Mapping[str, Any],
    header: Header,
    make_pickler: Callable[..., Pickler],
    extras: Sequence[Later],
) -> str:
    """`put` stores some bytes as a blob, and gives its name. Returns the name of the index."""
    stream = _Stream(put)
    buffers = parcel.dump(values, stream, make_pickler, _LEAST_BLOB)
    stream.flush()
    blobs = [[put(buffer.fetch()) for buffer in group] for group in (buffers, extras)]
    return put(pickle.dumps((stream.blobs, *blobs, list(values), header._replace(has_stored_names=True).as_stored())))


class DamagedSave(TransferError):
    """A blob of a save is missing or cannot be read."""


class StoredParcel(parcel.Parcel):
    """A parcel that is read from a save's blobs, and not from shared memory."""

    def __init__(self, saves: _core.SaveFolder, index: str) -> None:
        self._saves = saves
        self._stream, self._buffers, self._extras, names, header = pickle.loads(self._read(index))
        self._describe(names, header)

    def contents(self) -> tuple[Any, list[Any]]:
        return b"".join(map(self._read, self._stream)), list(map(self._read, self._buffers))

    def extra(self, position: int) -> Any:
        return self._read(self._extras[position])

    def _read(self, blob: str) -> Any:
        try:
            memory = memoryview(self._saves.load(blob))
        except _core.Refusal as error:
            raise DamagedSave(str(error)) from None
        # A process can have only so many mappings.
        return memory if memory.nbytes >= LARGE else bytearray(memory)
