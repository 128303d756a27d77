"""Lets a later cell of a group point at an object that an earlier cell sent.

An optimizer that is first used in the second cell must hold the parameters of the model that came with the first.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

from . import rebuild, references, sent_generators
from .pickler import Pickler
from .scan import has_identity

NAME = "<sent objects>"
"""The parcel's name for its last value: the parcel's objects that may be pointed at, by position."""
Key = tuple[Any, ...]
"""A sent object's key: the cell's serial number, and then the object's position or what `keys_of_pulled` gives."""

_held: dict[Key, references.Reference] = {}
_missed: list[Key] = []


class Collected:
    """Stands for the list of sent objects, which is complete only once everything before it is pickled."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.containers = {
            id(container): container for value in values for container in references.containers_in(value)
        }


class LinkingPickler(Pickler):
    """Pickles for a group: objects that the ranks have go as keys, and new ones are collected for later cells."""

    def __init__(
        self, known: Mapping[int, Key], classes: Set[type], collected: list[Any], *arguments: Any, **options: Any
    ) -> None:
        """The ranks already have the `known` objects, by id, and the `classes`."""
        self._known, self._classes, self._collected = known, classes, collected
        super().__init__(*arguments, **options)
        self.for_group = True
        self._boxed: list[Any] = []

    def note_box(self, part: Any, box: list[Any]) -> None:
        self.boxes[id(part)] = box
        self._boxed.append(part)

    def knows_anything(self) -> bool:
        return bool(self._known)

    def is_known(self, value: Any) -> bool:
        return id(value) in self._known

    def reducer_override(self, value: Any) -> Any:
        if type(value) in self._by_type and id(value) not in self._known:
            self._collected.append(value)
            return super().reducer_override(value)
        if type(value) is Collected:
            # An object's own pickling may have left a container out.
            self._collected += map(value.containers.get, value.containers.keys() & self.memo.copy().keys())
            # NumPy's generators allow no weak references, and so have not been collected.
            self._collected += self.findings.generators
            whole = tuple(self._collected)
            self._collected += self._boxed
            return _with_boxed, (whole, tuple(self.boxes.values()))
        if isinstance(value, type) and value in self._classes:
            return rebuild.own_class, (rebuild.tokens[value],)
        if id(value) in self._known:
            return recall, (self._known[id(value)],)
        # The parcel's own wrappers are left out, since they are still being pickled when the list of sent objects is.
        if has_identity(value) and not type(value).__module__.startswith("xeus_distributed."):
            self._collected.append(value)
        return super().reducer_override(value)


class ContainerLinkingPickler(LinkingPickler):
    """A slower `LinkingPickler` that also finds a known list or dictionary, which no reducer sees."""

    def persistent_id(self, value: Any) -> Key | None:
        return self._known.get(id(value))


def _with_boxed(whole: Iterable[Any], boxes: Iterable[list[Any]]) -> list[Any]:
    return [*whole, *(box[0] for box in boxes)]


def hold(serial: int, objects: list[Any]) -> None:
    """Keeps a cell's objects for later cells, weakly, so that `del model` in a rank still frees the model."""
    _held.update(((serial, position), references.to(value)) for position, value in enumerate(objects))


def keys_of_pulled(
    serial: int, name: str, objects: Iterable[references.Reference]
) -> Iterator[tuple[references.Reference, Key]]:
    """Gives each object of a pulled value a key, from its type and its position among the objects of that type.

    The notebook's copy and each rank's own get the same keys, as long as they have the same shape. `objects` are
    those of a scan towards the notebook.
    """
    by_type = collections.defaultdict(list)
    for reference in objects:
        by_type[type(reference()).__qualname__].append(reference)
    by_type.pop("NoneType", None)
    for kind, found in by_type.items():
        yield from ((reference, (serial, name, kind, len(found), index)) for index, reference in enumerate(found))


def hold_pulled(serial: int, name: str, objects: Iterable[references.Reference]) -> None:
    keys = list(keys_of_pulled(serial, name, objects))
    _held.update((key, reference) for reference, key in keys)
    sent_generators.follow_pulled(keys)


def take_lost() -> list[Key]:
    references.release_abandoned()
    lost = [key for key, reference in _held.items() if reference() is None] + _missed
    for key in lost:
        _held.pop(key, None)
    _missed.clear()
    return lost


def recall(key: Key) -> Any:
    value = _held[key]() if key in _held else None
    if value is None:
        _missed.append(key)
        raise LookupError(
            "it shares an object with an earlier value, and this rank has dropped that; run the cell again"
        )
    return value
