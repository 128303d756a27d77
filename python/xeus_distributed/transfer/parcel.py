"""Named values in shared memory: written once, and mapped copy-on-write by every reader.

The layout is the pickle, the large buffers at aligned offsets, the pickled index, and the index's offset.
"""

from __future__ import annotations

import contextlib
import pickle
import threading
from collections.abc import Callable, Iterable, Mapping
from importlib import import_module
from typing import Any

from .. import _core
from . import standard, stored_names
from .pickler import Pickler
from .regions import LARGE
from .scan import TransferError

Progress = Callable[[int, int], None]
"""A callback that gets the bytes written so far, and the total as far as it is known."""

_ALIGNMENT = 4096
_CHUNK = 16 << 20
_loading = threading.local()


class _Writer:
    def __init__(self, progress: Progress | None) -> None:
        self.file = _core.MemoryFile()
        self.total = 0
        self._progress = progress

    def expect(self, size: int) -> None:
        self.total = max(self.total, self.file.size + size)
        if size >= LARGE:
            _core.require_memory(size)

    def write(self, data: Any) -> None:
        view = pickle.PickleBuffer(data).raw()
        self.expect(len(view))
        # Writing in chunks lets an interrupt through. Chunks end at round offsets, where they split no huge page.
        while view:
            room = _CHUNK - self.file.size % _CHUNK
            self.file.append(view[:room])
            view = view[room:]
            # The memory is checked for each chunk, since every rank may be writing at once.
            if self.file.size % _CHUNK == 0:
                _core.require_memory(_CHUNK)
            if self._progress is not None:
                self._progress(self.file.size, self.total)


class _Unrelated(Exception):
    """Carries an error that the receiver's own code raised while the parcel was loading."""


class _Named:
    def __init__(self, name: str, value: Any) -> None:
        self._arguments = name, value

    def __reduce__(self) -> Any:
        return _deliver, self._arguments


def _deliver(name: str, value: Any) -> None:
    _loading.receive(name, value)


def named(values: Mapping[str, Any]) -> list[Any]:
    """Wraps the values so that, on loading, each value is handed over before the next is rebuilt."""
    # Lists and dictionaries never reach a reducer, so `from sys import argv` is caught here.
    singletons = standard.singletons()
    return [_Named(name, singletons.get(id(value), value)) for name, value in values.items()]


def load_named(
    stream: Any,
    buffers: Iterable[Any],
    names: list[str],
    bind: Callable[[str, Any], object],
    loads: Callable[..., object] = pickle.loads,
) -> None:
    arrived, unrelated = 0, None

    def receive(name: str, value: Any) -> None:
        nonlocal arrived
        try:
            bind(name, value)
        except Exception as error:
            raise _Unrelated(error) from None
        arrived += 1

    outer, _loading.receive = getattr(_loading, "receive", None), receive
    try:
        loads(stream, buffers=buffers)
    except _Unrelated as carrier:
        unrelated = carrier.args[0]
    except Exception as error:
        name = names[min(arrived, len(names) - 1)]
        raise TransferError(f"`{name}` could not be rebuilt ({type(error).__name__}: {error})") from error
    finally:
        _loading.receive = outer
    if unrelated is not None:
        raise unrelated


def import_submodules(names: Iterable[str]) -> None:
    for name in names:
        # If a value really needs the module, rebuilding it fails next and names the value.
        with contextlib.suppress(ImportError):
            import_module(name)


def write(
    values: Mapping[str, Any],
    header: dict[str, Any],
    make_pickler: Callable[..., Pickler] = Pickler,
    progress: Progress | None = None,
) -> _core.MemoryFile:
    """One pickle holds all the values, so objects that they share stay shared."""
    writer = _Writer(progress)
    large: list[memoryview] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if is_large := (view := buffer.raw()).nbytes >= LARGE:
            large.append(view)
        return not is_large

    make_pickler(writer, keep_in_band).dump(named(values))
    stream_size = writer.file.size
    writer.expect(sum(view.nbytes + _ALIGNMENT for view in large))
    spans = []
    for view in large:
        writer.write(bytes(-writer.file.size % _ALIGNMENT))
        spans.append((writer.file.size, writer.file.size + view.nbytes))
        writer.write(view)
    index_start = writer.file.size
    writer.write(
        pickle.dumps((stream_size, spans, list(values), {**header, "has_stored_names": True})) + index_start.to_bytes(8)
    )
    writer.file.seal()
    return writer.file


class Parcel:
    def __init__(self, mapping: _core.Mapping) -> None:
        self._memory = memoryview(mapping)
        index = self._memory[int.from_bytes(self._memory[-8:]) : -8]
        self._stream_size, self._spans, self.names, self.header = pickle.loads(index)

    @property
    def size(self) -> int:
        return self._memory.nbytes

    def load(self, bind: Callable[[str, Any], object], loads: Callable[..., object] | None = None) -> None:
        loads = loads or (pickle.loads if "has_stored_names" in self.header else stored_names.loads_first_format)
        buffers = [self._memory[start:end] for start, end in self._spans]
        load_named(self._memory[: self._stream_size], buffers, self.names, bind, loads)
