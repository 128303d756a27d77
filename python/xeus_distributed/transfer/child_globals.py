"""The globals that go to a spawned child along with a cell's code."""

from __future__ import annotations

import contextlib
import functools
import io
import os
from multiprocessing import process
from typing import Any, NamedTuple

from .. import _core, children
from . import parcel, rebuild, survey
from .pickler import Findings, Pickler


class Packed(NamedTuple):
    names: list[str]
    imports: list[str]
    stream: bytes
    """Their pickle. With a `path`, a token that is followed by the pickle in that file."""
    channels: list[Any]
    path: str = ""


class _Shared(NamedTuple):
    """Each task of a pool carries its function. Large globals are kept here for the workers that still lack them."""

    readers: frozenset[Any]
    wanted: list[str]
    undefined: set[str]
    packed: Packed
    file: _core.MemoryFile


_shared: list[_Shared] = []
os.register_at_fork(after_in_child=_shared.clear)


def children_by(*methods: str) -> frozenset[Any]:
    # Not active_children(), which reaps, and would race with the thread that joins them.
    living = list(vars(process)["_children"])
    return frozenset(child for child in living if getattr(child._popen, "method", None) in methods)


def release_unread() -> None:
    living = children_by("spawn", "forkserver")
    for shared in list(_shared):
        if not shared.readers & living:
            # Another pool's thread may have been first.
            with contextlib.suppress(ValueError):
                _shared.remove(shared)


def pack(findings: Findings, covered: set[str], is_starting: bool) -> Packed | None:
    """What the code behind `findings` reads. The message already has the `covered` names, and these are added."""
    namespace = rebuild.main_namespace()
    annotations = (name for name in findings.annotations if survey.is_annotation(namespace.get(name)))
    wanted = [name for name in (*findings.needs, *annotations) if name in namespace and name not in covered]
    if not wanted:
        return None
    release_unread()
    readers = frozenset() if is_starting else children_by("spawn", "forkserver")
    for shared in reversed(_shared):
        if (shared.readers, shared.wanted) == (readers, wanted) and not shared.undefined & namespace.keys():
            covered.update(wanted, shared.packed.names)
            return shared.packed

    surveys = survey.survey_closure(
        namespace,
        [survey.Want(name, False, frozenset(covered)) for name in wanted],
        measure=functools.partial(survey.survey, with_channels=is_starting),
        # Not an error yet: an initializer may be about to assign it.
        on_left_out=lambda name, error: _note_left_out(name, namespace[name], error),
    )
    covered.update(wanted, surveys)
    stream = io.BytesIO()
    pickler = Pickler(stream)
    pickler.channels = []
    pickler.dump(parcel.named({name: namespace[name] for name in surveys}))
    imports = survey.imports_of(surveys.values(), findings.attributes)
    packed = Packed(list(surveys), imports, stream.getvalue(), pickler.channels)
    if readers and len(packed.stream) >= parcel.LARGE:
        undefined = {name for found in surveys.values() for name in found.findings.needs if name not in namespace}
        # Without the memory for it, every message carries its own copy.
        with contextlib.suppress(_core.Refusal):
            _shared.append(_Shared(readers, wanted, undefined, *_in_file(packed)))
    return packed


def unpack(packed: Packed) -> None:
    """Globals that the child already has are kept, as in a fork, so a worker's own state survives the next task."""
    namespace = rebuild.main_namespace()
    if namespace.keys() >= set(packed.names):
        return
    rebuild.channels[:] = packed.channels
    parcel.import_submodules(packed.imports)
    parcel.load_named(_read(packed) if packed.path else packed.stream, (), packed.names, namespace.setdefault)


def _note_left_out(name: str, value: Any, error: Exception) -> None:
    children.left_out[name] = f"it is of type {type(value).__name__} ({type(error).__name__}: {error})"


def _in_file(packed: Packed) -> tuple[Packed, _core.MemoryFile]:
    _core.require_memory(len(packed.stream))
    token, file = os.urandom(16), _core.MemoryFile()
    file.append(token)
    file.append(packed.stream)
    file.seal()
    return packed._replace(stream=token, path=file.path), file


def _read(packed: Packed) -> memoryview:
    with contextlib.suppress(_core.Refusal):
        memory = memoryview(_core.Mapping(packed.path))
        # The path names a descriptor, whose number may have gone to another file.
        if memory[: len(packed.stream)] == packed.stream:
            return memory[len(packed.stream) :]
    raise survey.TransferError(
        f"this message's code reads `{'`, `'.join(packed.names)}`, which were kept only for the children that "
        "were running on the sender's machine when it was sent"
    )
