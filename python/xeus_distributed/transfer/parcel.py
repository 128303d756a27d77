"""Named values in shared memory: written once, and mapped copy-on-write by every reader.

The layout is the pickle, the large buffers at aligned offsets, the pickled index, and the index's offset.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

from .. import _core
from . import standard, stored_names
from .header import Header
from .pickler import Pickler
from .regions import LARGE, Later
from .scan import TransferError

Progress = Callable[[int, int], None]
"""A callback that gets the bytes written so far, and the total as far as it is known."""

_ALIGNMENT = 4096
_CHUNK = 16 << 20
_loading = threading.local()


class _Writer:
    """The file that a parcel is pickled into: shared memory, with checks for room and reports of progress."""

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
    """Pickles as a call that hands the value, with its name, to whoever is loading the parcel."""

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
    """Loads a pickle of what `named` gave, and calls `bind` for each value. A failure to rebuild names the value."""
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
    except TransferError:
        raise
    except (Exception, SystemExit) as error:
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


def dump(values: Mapping[str, Any], stream: Any, make_pickler: Callable[..., Pickler], least_apart: int) -> list[Later]:
    """One pickle holds all the values, so what they share stays shared. Returns the buffers that go beside it."""
    apart: list[Later] = []
    put_off: dict[int, Later] = {}

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        view, later = buffer.raw(), put_off.pop(id(buffer), None)
        if is_apart := later is not None or view.nbytes >= least_apart:
            apart.append(later or Later(view.nbytes, lambda: view))
        return not is_apart

    pickler = make_pickler(stream, keep_in_band)
    pickler.put_off = put_off
    pickler.dump(named(values))
    return apart


def write(
    values: Mapping[str, Any],
    header: Header,
    make_pickler: Callable[..., Pickler] = Pickler,
    progress: Progress | None = None,
    extras: Sequence[Later] = (),
) -> _core.MemoryFile:
    """Writes a parcel into sealed shared memory. `extras` are buffers that can be read without loading any value."""
    writer = _Writer(progress)
    buffers = dump(values, writer, make_pickler, LARGE)
    stream_size = writer.file.size
    writer.expect(sum(buffer.size + _ALIGNMENT for buffer in (*buffers, *extras)))
    spans = []
    for buffer in (*buffers, *extras):
        writer.write(bytes(-writer.file.size % _ALIGNMENT))
        spans.append((writer.file.size, writer.file.size + buffer.size))
        writer.write(buffer.fetch())
    stored = header._replace(has_stored_names=True, extra_spans=spans[len(buffers) :]).as_stored()
    index_start = writer.file.size
    writer.write(pickle.dumps((stream_size, spans[: len(buffers)], list(values), stored)) + index_start.to_bytes(8))
    writer.file.seal()
    return writer.file


class Parcel:
    """A parcel that has been opened. Its header is read at once, and its values by `load`."""

    def __init__(self, mapping: _core.Mapping) -> None:
        self._memory = memoryview(mapping)
        index = self._memory[int.from_bytes(self._memory[-8:]) : -8]
        self._stream_size, self._spans, names, header = pickle.loads(index)
        self._describe(names, header)

    def _describe(self, names: list[str], header: dict[str, Any]) -> None:
        self.names, self.header = names, Header.from_stored(header)
        self.siblings: list[Parcel] = []
        """The other ranks' parcels, which have the other parts of sharded tensors."""
        self.referred: list[Any] = []
        """What stands for each of the header's references."""

    def contents(self) -> tuple[Any, list[Any]]:
        """The pickle and its buffers."""
        return self._memory[: self._stream_size], [self._memory[start:end] for start, end in self._spans]

    def extra(self, position: int) -> Any:
        return self._memory[slice(*self.header.extra_spans[position])]

    def load(self, bind: Callable[[str, Any], object], loads: Callable[..., object] | None = None) -> None:
        loads = loads or (self._loads if self.header.has_stored_names else stored_names.loads_first_format)
        _loading.parcel = self
        try:
            load_named(*self.contents(), self.names, bind, loads)
        finally:
            _loading.parcel = None

    def _loads(self, stream: Any, buffers: Iterable[Any]) -> None:
        referred = self.referred

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> Any:
                return referred[number]

        if referred:
            Unpickler(io.BytesIO(stream), buffers=buffers).load()
        else:
            pickle.loads(stream, buffers=buffers)


def being_loaded() -> Parcel:
    return _loading.parcel
