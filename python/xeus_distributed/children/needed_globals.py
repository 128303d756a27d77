"""The globals that go to a spawned child along with a cell's code."""

from __future__ import annotations

import contextlib
import functools
import io
import operator
import threading
from typing import Any, NamedTuple

from .. import _core
from ..transfer import parcel, rebuild, scan
from ..transfer.pickler import Findings, Pickler
from ..transfer.regions import LARGE
from . import left_out

_ABSENT = object()


class Packed(NamedTuple):
    """The globals that go to a child along with one function or class."""

    names: list[str]
    imports: list[str]
    stream: bytes | str
    """The globals' pickle, or the path of the memory that holds it."""
    channels: list[Any]


class _Shared(NamedTuple):
    """Large globals that are kept in shared memory for a pool's workers, so that each task carries only their path."""

    packed: Packed
    file: _core.MemoryFile
    values: dict[str, Any]
    """The value of every name that was looked at while packing."""

    def is_current(self, namespace: dict[str, Any]) -> bool:
        return all(map(operator.is_, self.values.values(), (namespace.get(name, _ABSENT) for name in self.values)))


_per_thread = threading.local()


def _shared_by_this_pool() -> dict[Any, _Shared] | None:
    """The calling pool's large globals, or None if no pool is calling.

    Each pool pickles its tasks on one thread. The globals are stored with that thread, and so are freed as it ends.
    """
    thread = threading.current_thread()
    parts = (getattr(thread, "_target", None), *getattr(thread, "_args", ()))
    pool_functions = ("Pool._handle_tasks", "_SafeQueue._on_queue_feeder_error")
    is_pool_thread = any(callable(part) and getattr(part, "__qualname__", "") in pool_functions for part in parts)
    return vars(_per_thread).setdefault("shared", {}) if is_pool_thread else None


def pack(findings: Findings, covered: set[str], is_starting: bool) -> Packed | None:
    """Packs the globals that the code behind `findings` reads, apart from those in `covered`, and adds them there."""
    namespace = rebuild.main_namespace()
    annotations = (name for name in findings.annotations if scan.is_annotation(namespace.get(name)))
    wanted = tuple(name for name in (*findings.needs, *annotations) if name in namespace and name not in covered)
    if not wanted:
        return None
    shared, key = _shared_by_this_pool(), (wanted, frozenset(covered))
    if shared and key in shared and shared[key].is_current(namespace):
        packed = shared[key].packed
    else:
        packed, needs = _pack_anew(wanted, findings, key[1], is_starting)
        # An outdated shared pickle stays, since tasks on their way still name it. Later tasks carry their own copies.
        if shared is not None and key not in shared and len(packed.stream) >= LARGE:
            with contextlib.suppress(_core.Refusal):
                shared[key] = _share(packed, {name: namespace.get(name, _ABSENT) for name in needs})
                packed = shared[key].packed
    covered.update(wanted, packed.names)
    return packed


def unpack(packed: Packed) -> None:
    """Globals that the child already has are kept, as in a fork, so a worker's own state survives the next task."""
    namespace = rebuild.main_namespace()
    if namespace.keys() >= set(packed.names):
        return
    rebuild.use_channels(packed.channels)
    parcel.import_submodules(packed.imports)
    stream = _core.Mapping(packed.stream) if isinstance(packed.stream, str) else packed.stream
    parcel.load_named(stream, (), packed.names, namespace.setdefault)


def _pack_anew(
    wanted: tuple[str, ...], findings: Findings, covered: frozenset[str], is_starting: bool
) -> tuple[Packed, set[str]]:
    """Returns the packed globals, and every name that was looked at."""
    namespace = rebuild.main_namespace()

    def note_left_out(name: str, error: Exception) -> None:
        # A global that cannot go is no error yet, since a pool's initializer may be about to assign the name.
        left_out.note(name, f"it is of type {type(namespace[name]).__name__} ({type(error).__name__}: {error})")

    scans = scan.scan_with_needs(
        namespace,
        [scan.Want(name, False, covered) for name in wanted],
        measure=functools.partial(scan.scan, with_channels=is_starting),
        on_left_out=note_left_out,
    )
    stream = io.BytesIO()
    pickler = Pickler(stream)
    pickler.channels = []
    pickler.dump(parcel.named({name: namespace[name] for name in scans}))
    imports = scan.imports_of(scans.values(), findings.attributes)
    needs = {*wanted, *scans, *pickler.findings.needs}
    return Packed(list(scans), imports, stream.getvalue(), pickler.channels), needs


def _share(packed: Packed, values: dict[str, Any]) -> _Shared:
    assert isinstance(packed.stream, bytes)
    _core.require_memory(len(packed.stream))
    file = _core.MemoryFile()
    file.append(packed.stream)
    file.seal()
    return _Shared(packed._replace(stream=file.path), file, values)
