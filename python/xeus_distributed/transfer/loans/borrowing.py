"""A rank's side: where each storage came from, and whether it is still as it came."""

from __future__ import annotations

import collections
import itertools
import os
import weakref
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from ... import _core
from ...common.kinds import instance_of
from ..fingerprints import storage_digests
from ..references import reachable
from ..way_back import WayBack


class _Origin:
    """What a rank knows of one storage that came from the notebook: its key, its GPU there, and its first contents."""

    def __init__(self, storage: Any, key: int, gpu: int | None) -> None:
        self.key = key
        """0 for a storage that is not lent, and only has to go back to its GPU."""
        self.gpu = gpu
        self.storage = weakref.ref(storage, self._on_freed)
        self.address = id(storage)
        self.digest: storage_digests.Digest | None = None
        self.mappings: tuple[_core.Mapping, _core.Mapping] | None = None
        """For a storage that lies in its parcel: the mapping that it lies in, and one that nothing writes to."""

    def _on_freed(self, _reference: object) -> None:
        self.mappings = None
        _living.pop(self.address, None)
        if self.digest is not None:
            _freed.append(self)

    def has_its_pages(self, storage: Any) -> bool:
        """Whether the storage lies in its parcel's mapping, and is unchanged there."""
        if self.mappings is None:
            return False
        used, original = self.mappings
        return used.is_unchanged(original, storage.data_ptr() - used.address, storage.nbytes())


_living: dict[int, _Origin] = {}
_freed: list[_Origin] = []
"""`model.to(device)` frees the storages that came, and the new ones are then known by their contents."""
_arriving_in: list[tuple[_core.Mapping, _core.Mapping]] = []


def expect(used: _core.Mapping | None, path: str = "") -> None:
    """Call with a parcel's mapping and path before loading it, and with None afterwards."""
    _arriving_in[:] = [] if used is None else [(used, _core.Mapping(path))]


def borrow(storage: Any, key: int, gpu: int | None) -> Any:
    origin = _living[id(storage)] = _Origin(storage, key, gpu)
    if key and storage.device.type == "cpu":
        for used, original in _arriving_in:
            if 0 <= storage.data_ptr() - used.address < memoryview(used).nbytes:
                origin.mappings = used, original
    if key and (origin.mappings is None or os.environ["XEUS_DISTRIBUTED_GPUS"] != "0"):
        origin.digest = storage_digests.of(storage)
    return storage


def digest_of(storage: Any) -> storage_digests.Digest:
    """The storage's digest. It is computed only once for a storage that lies unchanged in its parcel."""
    origin = _living.get(id(storage))
    if origin is None or not origin.has_its_pages(storage):
        return storage_digests.of(storage)
    origin.digest = origin.digest or storage_digests.of(storage)
    return origin.digest


def is_as_it_came(storage: Any) -> bool:
    """Whether the storage is known to be unchanged since it arrived. False wherever only a digest could tell."""
    origin = _living.get(id(storage))
    return origin is not None and origin.has_its_pages(storage)


def plan_way_back(
    way_back: WayBack, pulled: Mapping[str, Any], storages: Container[int], keys: Iterable[int], gpus: Mapping[str, int]
) -> list[str]:
    """Chooses which of the `storages`, by id, stay here, and which go to a GPU. Returns the names that leave some here.

    The notebook still has the storages with those `keys`, and had each of the names in `gpus` on that GPU.
    """
    valid, lacking = set(keys), []
    _freed[:] = [freed for freed in _freed if freed.key in valid]
    freed_by_digest = collections.defaultdict(list)
    for freed in _freed:
        freed_by_digest[freed.digest].append(freed)
    way_back.homes = {
        address: living.gpu
        for address, living in list(_living.items())
        if address in storages and living.gpu is not None
    }
    for name, model in pulled.items():
        if not instance_of(model, "torch.nn", "Module"):
            continue
        for parameter in model.parameters():
            if parameter.requires_grad:
                continue
            for position, storage in enumerate(storages_of(parameter)):
                origin = _unchanged_origin(storage, freed_by_digest) if id(storage) in storages else None
                if origin is not None and origin.key in valid:
                    way_back.lent[id(storage)] = origin.key
                    lacking.append(name)
                elif position == 0:
                    break
        _follow_neighbours(model, gpus.get(name), way_back, storages)
    return list(dict.fromkeys(lacking))


def storages_of(tensor: Any) -> Iterator[Any]:
    """The tensor's own storage, and then those that hang on it, as a quantised weight's scales do."""

    def is_followed(part: Any) -> bool:
        return not callable(part) and type(part).__name__ != "module"

    for part in (tensor, *reachable(vars(tensor), is_followed, 1000).values()):
        if instance_of(part, "torch", "Tensor") and type(part.data).__name__ == "Tensor" and not part.is_sparse:
            yield part.untyped_storage()


def _unchanged_origin(storage: Any, moved: Mapping[Any, list[_Origin]]) -> _Origin | None:
    if (origin := _living.get(id(storage))) is None:
        candidates = moved.get(storage_digests.of(storage)) if moved and storage.device.type != "meta" else None
        return candidates.pop(0) if candidates else None
    if origin.mappings is not None:
        return origin if origin.has_its_pages(storage) else None
    return origin if origin.key and storage_digests.of(storage) == origin.digest else None


def _follow_neighbours(module: Any, above: int | None, way_back: WayBack, wanted: Container[int]) -> None:
    """A tensor that the rank has added, as an adapter is, goes where the notebook has the rest of its module."""

    def storages(recurse: bool) -> Iterator[int]:
        tensors = itertools.chain(module.parameters(recurse), module.buffers(recurse))
        return (id(storage) for tensor in tensors for storage in storages_of(tensor))

    gpu = next((_living[address].gpu for address in storages(True) if address in _living), above)
    if gpu is not None:
        way_back.homes |= {address: gpu for address in storages(False) if address not in _living and address in wanted}
    for child in module.children():
        _follow_neighbours(child, gpu, way_back, wanted)
