"""Pickles what is new since a loop began. An old object goes as its path, and a tensor's memory as a blob."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import re
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

from ... import _core
from ...common import notices
from ...common.kinds import has_class_named, instance_of
from ...common.secret_texts import secrets_of_environment
from ...transfer import stored_names
from ...transfer.fingerprints import storage_digests
from ...transfer.pickler import Pickler
from ...transfer.stand_in import StandIn
from ..errors import ResumeError
from . import bulk, graphs, guarded, rows, slots
from .kinds import is_dtensor
from .observation import Comparison, Observation
from .views import Views
from .walk import Finder

Put = Callable[[Any], str]
"""Stores some bytes as a blob, and gives its name."""
_LEAST_BLOB = 64 << 10


class Contents(NamedTuple):
    """Marks a storage whose bytes alone are wanted. It is loaded as a function that gives them as a tensor."""

    storage: Any


class Pickled(NamedTuple):
    """A pickle that is not stored yet. Its buffers and storages are still the live objects' memory."""

    stream: bytes
    buffers: list[pickle.PickleBuffer]
    storages: list[Any]

    @property
    def size(self) -> int:
        return (
            len(self.stream)
            + sum(buffer.raw().nbytes for buffer in self.buffers)
            + sum(map(bulk.size_of, self.storages))
        )

    def store(self, put: Put) -> tuple[Any, ...]:
        """Returns what `load` needs. A GPU's storages are copied one at a time."""
        storages = [_stored(_bytes_of(storage), put) for storage in self.storages]
        return put(self.stream), [_stored(buffer.raw(), put) for buffer in self.buffers], storages


def _bytes_of(storage: Any) -> memoryview:
    """`Tensor.numpy` would forbid the storage to be resized ever after, which FSDP and `out=` do."""
    import numpy

    return memoryview(numpy.from_dlpack(storage_digests.bytes_in(storage).to("cpu")))


def _stored(data: memoryview, put: Put) -> bytes | str:
    return put(data) if data.nbytes >= _LEAST_BLOB else bytes(data)


def dump(value: Any, before: Observation, comparison: Comparison, views: Views) -> Pickled:
    """Raises unless all of the value can be pickled."""

    def refuse(what_is_lost: str) -> None:
        raise pickle.PicklingError(what_is_lost)

    stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    pickler = _Pickler(stream, buffers.append, before, comparison, views)
    with notices.sent_to(refuse), warnings.catch_warnings(action="ignore"):
        pickler.dump(value)
        pickler.dump([(items, _core.layout_of_set(items)) for items in pickler.sets.values()])
    return Pickled(stream.getvalue(), buffers, [storage for _, storage in pickler.storages.values()])


class _Pickler(Pickler):
    """Writes old objects and secrets as references, which `load` resolves in the later run."""

    def __init__(
        self, file: Any, buffer_callback: Any, before: Observation, comparison: Comparison, views: Views
    ) -> None:
        self._before, self._comparison, self._views = before, comparison, views
        self.sets: dict[int, Any] = {}
        self._rows = [
            (pickle.dumps((seen.path, known.digest)), known)
            for address, known in before.rows.items()
            if (seen := before.seen[address]).is_needed
        ]
        self._secrets = secrets_of_environment()
        secrets = sorted({*self._secrets, *before.possible_secrets, *before.keys}, key=len, reverse=True)
        self._around_secrets = re.compile(f"({'|'.join(map(re.escape, secrets)) or '(?!)'})").split
        self.storages: dict[int, tuple[int, Any]] = {}
        super().__init__(file, buffer_callback)

    def persistent_id(self, value: Any) -> Any:
        cls = type(value)
        if cls is str:
            if value in self._secrets:
                return "variable", self._secrets[value]
            # A path has texts of its own, so it goes as bytes.
            if value in self._before.texts:
                return "text", pickle.dumps(self._before.texts[value])
            return ("joined", parts) if len(value) > 8 and len(parts := self._around_secrets(value)) > 1 else None
        if cls is int:
            # Keras and others find an object's state by its id.
            found = self._comparison.found_at(value)
            return None if found is None else ("id", found.value)
        if cls is Contents:
            return "contents", self._number_of(value.storage)
        if cls in (set, frozenset):
            self.sets[id(value)] = value
        if cls is not tuple and self._comparison.is_old(value):
            seen = self._before.seen[id(value)]
            return "old", pickle.dumps(seen.path), seen.cls.__name__.encode(), seen.is_needed
        if cls in rows.CLASSES:
            for holder, known in self._rows:
                if (place := known.places.get(id(value))) is not None:
                    return "row", holder, place
        if not bulk.is_storage(value):
            return None
        if (view := self._views.reduce(value)) is not NotImplemented:
            return "view", *view
        return "storage", self._number_of(value), str(value.device).encode()

    def _number_of(self, storage: Any) -> int:
        return self.storages.setdefault(id(storage), (len(self.storages), storage))[0]

    def _reduce_own_code(self, value: Any) -> Any:
        return stored_names.reduce(value) if type(value) in (type(dump), type) else NotImplemented

    def reducer_override(self, value: Any) -> Any:
        if instance_of(value, "torch", "Tensor"):
            state = vars(value), {name: getattr(value, name) for name in slots.OF_LEAVES if value.is_leaf}
            if vars(value).get("is_paged"):
                copy = slots.tensor_on(value.untyped_storage(), slots.layout_of(value))
                return _paged_tensor, (copy, value.page_deviceid)
            if is_dtensor(value):
                arguments = value._local_tensor, value.device_mesh, value.placements, value.shape, value.stride()
                return _sharded_tensor, arguments, state, None, None, _fill_tensor
            if slots.has_own_memory(value) and not (value.is_conj() or value.is_neg()):
                layout = type(value), value.untyped_storage(), slots.layout_of(value)
                return _tensor, layout, state, None, None, _fill_tensor
        if has_class_named(value, "FSDPModule") or has_class_named(value, "DeviceMesh"):
            raise pickle.PicklingError(f"a {type(value).__name__} belongs to its process group")
        for reduce in (self._views.reduce, guarded.reduce):
            if (reduced := reduce(value)) is not NotImplemented:
                return reduced
        return super().reducer_override(value)


def _tensor(cls: type, storage: Any, layout: tuple[Any, ...]) -> Any:
    torch, tensor = sys.modules["torch"], slots.tensor_on(storage, layout)
    return tensor if cls is torch.Tensor else torch.Tensor._make_subclass(cls, tensor)


def _paged_tensor(numbers: Any, gpu: int) -> Any:
    """bitsandbytes keeps an optimizer's state in memory that looks like the CPU's, and that the GPU can reach."""
    device = sys.modules["torch"].device("cuda", gpu)
    paged = import_module("bitsandbytes.functional").get_paged(*numbers.shape, dtype=numbers.dtype, device=device)
    return paged.copy_(numbers)


def _sharded_tensor(local: Any, mesh: Any, placements: Any, shape: Any, stride: Any) -> Any:
    cls = import_module("torch.distributed._tensor").DTensor
    return cls.from_local(local.detach(), mesh, placements, run_check=False, shape=shape, stride=stride)


def _fill_tensor(tensor: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    vars(tensor).update(state[0])
    for name, part in state[1].items():
        if part is not None:
            setattr(tensor, name, part)
    if not state[1]:
        graphs.mark_as_cut_off(tensor)


def load(stored: tuple[Any, ...], get: Callable[[str], Any], finder: Finder) -> tuple[Any, list[tuple[Any, bytes]]]:
    """`get` gives a blob's memory. Loading changes no old object, so the value comes with the layouts of its sets."""
    stream, buffers, storages = stored
    made: dict[int, Any] = {}

    def memory(kept: bytes | str) -> Any:
        return bytearray(kept) if isinstance(kept, bytes) else memoryview(get(kept))

    def contents(number: int) -> Any:
        torch, data = import_module("torch"), memory(storages[number])
        return torch.frombuffer(data, dtype=torch.uint8) if len(data) else torch.empty(0, dtype=torch.uint8)

    def old(path: slots.Path, class_name: str, is_needed: bool = True) -> Any:
        try:
            value = finder.follow(path)
        except LookupError:
            if not is_needed:
                return StandIn(f"`{slots.text_of(path)}` is from a turn that resume=on has skipped")
            raise ResumeError(f"this run has no `{slots.text_of(path)}`") from None
        if type(value).__name__ != class_name:
            raise ResumeError(f"`{slots.text_of(path)}` was a {class_name}, and is now a {type(value).__name__}")
        return value

    @functools.cache
    def rows_in(holder: bytes) -> list[Any]:
        path, digest = pickle.loads(holder)
        with contextlib.suppress(LookupError):
            if bulk.digest_if_long_and_plain(container := finder.follow(path)) == digest:
                return rows.inside(container)
        raise ResumeError(f"`{slots.text_of(path)}` holds other data")

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            match key:
                case "old", path, class_name, is_needed:
                    return old(pickle.loads(path), class_name.decode(), is_needed)
                case "row", holder, place:
                    return rows_in(holder)[place]
                case "text", path:
                    return old(pickle.loads(path), "str")
                case "variable", name:
                    if name not in os.environ:
                        raise ResumeError(f"the environment has no {name}")
                    return os.environ[name]
                case "joined", parts:
                    return "".join(parts)
                case "id", value:
                    return id(value)
                case "view", make, arguments:
                    return make(*arguments)
                case "contents", number:
                    return lambda: contents(number)
            _, number, device = key
            if number not in made:
                made[number] = contents(number).to(device.decode(), copy=True).untyped_storage()
            return made[number]

    unpickler = Unpickler(io.BytesIO(get(stream)), buffers=[bytearray(memory(buffer)) for buffer in buffers])
    return unpickler.load(), unpickler.load()
