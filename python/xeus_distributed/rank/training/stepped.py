"""The tensors that this rank has stepped."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Container
from typing import Any

from ... import _core
from ...common import place
from ...transfer.fingerprints import samples, storage_digests
from . import tensors
from .tensors import NotesOnTensors

Shapes = collections.Counter[tuple[int, ...]]


class Stepped:
    """Knows every living tensor that was stepped, and which of them no save or pull has covered since."""

    def __init__(self) -> None:
        self._all = NotesOnTensors[object]()
        """Each tensor's digest after its first step, or None where nothing will compare it."""
        self._is_unsaved = NotesOnTensors[bool]()
        self._optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._layouts: dict[int, list[int]] = {}
        """For each optimizer whose tensors count as unsaved: the sizes of its groups."""
        self.shapes_of_sets: dict[frozenset[Any], Shapes] = {}
        """The shapes of each set of tensors that are stepped together."""

    def is_known(self, optimizer: Any) -> bool:
        """Whether another step of the optimizer changes nothing here. This is asked at every step."""
        return not self.is_new(optimizer) and self._layouts.get(id(optimizer)) == _layout_of(optimizer)

    def is_new(self, optimizer: Any) -> bool:
        return self._optimizers.get(id(optimizer)) is not optimizer

    def add_optimizer(self, optimizer: Any) -> None:
        self._optimizers[id(optimizer)] = optimizer
        self._layouts[id(optimizer)] = _layout_of(optimizer)

    def add(self, stepped: list[Any]) -> bool:
        """Before their step. Returns whether any of the tensors is new."""
        fresh = [tensor for tensor in stepped if tensor not in self._all]
        for tensor in fresh:
            self._all.set(tensor, None)
        self.add_unsaved(stepped)
        shapes = Shapes(map(tensors.shape_of, stepped))
        self.shapes_of_sets[frozenset(shapes.items())] = shapes
        return bool(fresh)

    def note_first_step(self, stepped: list[Any]) -> None:
        if place.world_size == 1:
            return
        with storage_digests.remembered():
            for tensor in stepped:
                if self._all.get(tensor) is None:
                    digest = tensors.digest_of(tensor)
                    self._all.set(tensor, digest if isinstance(digest, tuple) else ())

    def __contains__(self, tensor: Any) -> bool:
        return tensor in self._all

    def optimizers(self) -> list[Any]:
        return list(self._optimizers.values())

    def tensors(self) -> list[Any]:
        # A loop may put new tensors into its optimizer's groups, as pruning and densifying do.
        for optimizer in self.optimizers():
            if fresh := [tensor for tensor in tensors.stepped_by(optimizer) if tensor not in self._all]:
                self.add(fresh)
        return self._all.tensors()

    def add_unsaved(self, changed: list[Any]) -> None:
        for tensor in changed:
            self._is_unsaved.set(tensor, True)

    def unsaved(self) -> list[Any]:
        return [tensor for tensor, is_unsaved in self._is_unsaved.items() if is_unsaved]

    def note_safe(self, scanned: Container[int] | None = None) -> None:
        """The tensors with those storages have been pulled, or else all have been saved."""
        for tensor in self.unsaved():
            self._is_unsaved.set(tensor, scanned is not None and not tensors.is_among(tensor, scanned))
        self._layouts.clear()

    def digests_of_weights(self) -> tuple[str, str]:
        """After the first step, and now. Both are equal on ranks that train one model together."""
        living = self._all.items() if place.world_size > 1 else []
        if not living:
            return "", ""
        first = _digest_of([digest for _, digest in living])
        return first, _digest_of([first, *(samples.of_tensor(tensor) for tensor, _ in living)])


def _layout_of(optimizer: Any) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _digest_of(parts: list[Any]) -> str:
    return f"{_core.hash_bytes(repr(parts).encode()):x}"
