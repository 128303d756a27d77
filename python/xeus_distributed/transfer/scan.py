"""Pickles names one by one without keeping the bytes, to learn what they need and whether they can go."""

from __future__ import annotations

import contextlib
import pickle
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .. import _core
from ..common.kinds import stage_of
from . import culprit, frameworks, references
from .garbage import collection_paused
from .pickler import Findings, Pickler
from .way_back import WayBack

_SEARCHED_BYTES = 1 << 20
_NAME_IN_MAIN = re.compile(rb"__main__(?:\.|\x94\x8c.(?=\w+\x94\x93))(\w+)", re.DOTALL)
"""Matches a name of `__main__` in a text, or in a pickle that a value has made of a part of itself."""
_WITHOUT_IDENTITY = (type, CodeType, FunctionType, ModuleType, pickle.PickleBuffer)


class TransferError(Exception):
    """A value cannot go, or could not be rebuilt. The message names it."""


class Want(NamedTuple):
    """A request to send one name, and with it the globals that its value's code reads."""

    name: str
    required: bool
    """Whether the name has to go. Otherwise it is left out if its value cannot be pickled."""
    shadowed: Set[str] = frozenset()
    """Names that the receiver will have assigned before this value's code runs."""
    user: str | None = None
    """The name whose code reads this name."""


@dataclass
class Scan:
    """What pickling one value has shown, without the pickle's bytes."""

    findings: Findings
    digest: int
    objects: dict[int, references.Reference]
    """By id, the objects in the value that have an identity worth keeping. `compare` finds these and the digest."""
    is_only_data: bool
    """Whether the value has only Python's own types and small tensors, which scan alike in either direction."""


def has_identity(value: Any) -> bool:
    return type(value).__weakrefoffset__ != 0 and not issubclass(type(value), _WITHOUT_IDENTITY)


class _Sink:
    """Throws a pickle away, apart from its size, its digest and the classes that its texts name, as hydra's do."""

    def __init__(self, compare: bool) -> None:
        self._compare = compare
        self.size = self.digest = 0
        self.names: set[str] = set()

    def write(self, data: Any) -> None:
        if type(data) is bytes and self.size < _SEARCHED_BYTES and b"__main__" in data:
            self.names.update(name.decode() for name in _NAME_IN_MAIN.findall(data))
        self.size += memoryview(data).nbytes
        if self._compare:
            self.digest = hash((self.digest, _core.hash_bytes(data)))


class _Scanner(Pickler):
    """The pickler behind `scan`. It puts off the types that come in thousands, and scans those values together."""

    def __init__(self, sink: _Sink, to_notebook: bool, way_back: WayBack | None) -> None:
        super().__init__(sink, sink.write, to_notebook=to_notebook, way_back=way_back)
        self.objects: dict[int, references.Reference] = {}
        self.is_only_data = True
        self._scans = frameworks.scans_by_type()
        self._put_off: dict[type, list[Any]] = {kind: [] for kind in self._scans}

    def read(self, value: Any) -> None:
        self.dump(value)
        for kind, scan_together in self._scans.items():
            while values := self._put_off[kind]:
                self._put_off[kind] = []
                self.note_objects(values)
                for unscanned in scan_together(values, self):
                    self.is_only_data = False
                    # The pickle already has a placeholder for the value itself.
                    reduced = super().reducer_override(unscanned)
                    self.dump(unscanned.__reduce_ex__(5) if reduced is NotImplemented else reduced)

    def reducer_override(self, value: Any) -> Any:
        if (put_off := self._put_off.get(type(value))) is not None:
            put_off.append(value)
            return object, ()
        if value is object:
            return NotImplemented
        self.is_only_data = False
        if self.for_digest and has_identity(value):
            self.objects[id(value)] = weakref.ref(value)
        return super().reducer_override(value)

    def note_objects(self, values: list[Any]) -> None:
        if self.for_digest:
            self.objects.update(zip(map(id, values), map(weakref.ref, values), strict=True))


def scan(
    value: Any,
    *,
    compare: bool = False,
    list_objects: bool = False,
    to_notebook: bool = False,
    way_back: WayBack | None = None,
    with_channels: bool = False,
) -> Scan:
    sink = _Sink(compare)
    pickler = _Scanner(sink, to_notebook, way_back)
    pickler.only_findings = not compare
    pickler.for_digest = compare or list_objects
    pickler.channels = [] if with_channels else None
    pickler.for_group = pickler.for_digest
    with collection_paused():
        pickler.read(value)
    if pickler.for_digest:
        kept = [*references.containers_in(value), *pickler.findings.bases, *pickler.findings.generators]
        pickler.objects.update((id(part), references.to(part)) for part in kept)
    pickler.findings.size += sink.size
    pickler.findings.mentioned |= sink.names
    pickler.findings.bases.clear()
    return Scan(pickler.findings, sink.digest, pickler.objects, pickler.is_only_data)


class ScanCache:
    """Scans each value once, for work during which no value changes."""

    def __init__(self, *, compare: bool = False, to_notebook: bool = False, way_back: WayBack | None = None) -> None:
        self._options: dict[str, Any] = {"compare": compare, "to_notebook": to_notebook, "way_back": way_back}
        self._by_id: dict[int, tuple[Any, Scan]] = {}

    def __call__(self, value: Any) -> Scan:
        if id(value) not in self._by_id:
            # The value is kept, so that no other value can get its id.
            self._by_id[id(value)] = value, scan(value, **self._options)
        return self._by_id[id(value)][1]


def is_annotation(value: Any) -> bool:
    return isinstance(value, type | ModuleType) or type(value).__module__ in ("typing", "types")


def scan_with_needs(
    namespace: Mapping[str, Any],
    wants: Iterable[Want],
    *,
    reassigned: Set[str] = frozenset(),
    measure: Callable[[Any], Scan] = scan,
    on_left_out: Callable[[str, Exception], None] = lambda name, error: None,
) -> dict[str, Scan]:
    """The wanted names that `namespace` has, and all that they need, in an order that can be rebuilt.

    The receiver assigns the `reassigned` names somewhere itself, so code can do without them.
    """
    scans: dict[str, Scan] = {}
    followed: dict[tuple[str, bool], Set[str]] = {}
    pending = list(wants)
    for want in pending:
        name, earlier = want.name, followed.get((want.name, want.required))
        if name not in namespace or (earlier is not None and (earlier is want.shadowed or earlier <= want.shadowed)):
            continue
        if earlier is not None:
            want = want._replace(shadowed=want.shadowed & earlier)
        followed[name, want.required] = want.shadowed
        try:
            findings = (scans.get(name) or scans.setdefault(name, measure(namespace[name]))).findings
        except Exception as error:
            if not want.required:
                on_left_out(name, error)
                continue
            used_by = f", which `{want.user}` uses" if want.user else ""
            raise TransferError(f"`{name}`{used_by}: {culprit.describe(name, namespace[name], error)}") from None
        needs = [other for other in findings.needs if other not in want.shadowed]
        pending += [Want(other, want.required and other not in reassigned, want.shadowed, name) for other in needs]
        if findings.runs_on_arrival:
            pending += [Want(other, False, user=name) for other in findings.needs]
        extras = [
            *findings.aliases,
            *findings.mentioned,
            *(other for other in findings.annotations if is_annotation(namespace.get(other))),
        ]
        pending += [Want(other, False, want.shadowed, name) for other in extras]
    if len(scans) < 2:
        return scans
    position = {name: index for index, name in enumerate(getattr(namespace, "order", namespace))}
    return dict(sorted(scans.items(), key=lambda item: (stage_of(namespace[item[0]]), position[item[0]])))


def imports_of(scans: Iterable[Scan], attributes: Set[str] = frozenset()) -> list[str]:
    """The modules behind these values, with the submodules that code reaches as attributes, as in `xml.dom`."""
    modules: dict[str, None] = {}
    wanted = set(attributes)
    for scanned in scans:
        modules.update(scanned.findings.modules)
        wanted |= scanned.findings.attributes
    found = [
        name
        for name in modules
        if name in sys.modules and name.partition(".")[0] not in ("__main__", "xeus_distributed", "cloudpickle")
    ]
    for parent in found:
        with contextlib.suppress(AttributeError):
            if sys.modules[parent].__path__:
                found += [
                    child
                    for name in sorted(wanted)
                    if (child := f"{parent}.{name}") in sys.modules and child not in modules
                ]
    return list(dict.fromkeys(found))
