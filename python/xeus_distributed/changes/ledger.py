"""The places in modules that have changed outside imports, each with what it held before."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .. import _core
from ..transfer.references import SCALARS
from .edits import Kept, Mark, Path, Step, is_same, read

Event = tuple[int, Any, Any, Any]
"""From a look: the serial of the object that has changed, the kind and key of the step, and the value before."""
_CONTENTS, _ORDER = Step("contents"), Step("order")
_MOST_ORDERED = 1000


class Holder(NamedTuple):
    """A module, class, function, container or other object, some of whose parts have changed."""

    root: str
    path: Path
    line: list[Any]
    """The objects along the path, from the module to the holder itself."""
    before: dict[Step, Any]
    is_early: bool = False
    """Whether the parts differ from a new process's, which they may also do by chance, as in the order of a set."""

    @property
    def owner(self) -> Any:
        return self.line[-1]

    def changes(self) -> Iterator[tuple[Step, Any, Any]]:
        """Each step with its value before and now. A list's new contents refer to the old items that it still has."""
        for step, before in list(self.before.items()):
            now: Any = None if step == _ORDER else read(self.owner, step)
            if step == _CONTENTS:
                kept = {address: Kept(position) for position, (address, _) in enumerate(before)}
                if [address for address, _ in before] != list(map(id, now)):
                    yield step, Mark.UNKNOWN, tuple(kept.get(id(item), item) for item in now)
            elif step != _ORDER and not is_same(before, now):
                yield step, before, now
        # The order comes last, when the receiver has all the keys.
        if _ORDER in self.before and len(self.owner) <= _MOST_ORDERED and SCALARS.issuperset(map(type, self.owner)):
            yield _ORDER, Mark.UNKNOWN, read(self.owner, _ORDER)


class Ledger:
    """Keeps the first value of each place that has changed outside imports.

    The watch remembers only its last look, so this adds up the looks between which the notebook's code ran.
    """

    def __init__(self, watch: _core.ModuleWatch) -> None:
        self._watch = watch
        self._before: dict[int, dict[Step, Any]] = {}
        self._early: list[tuple[str, Path, dict[Step, Any]]] = []

    def add(self, events: Iterable[Event]) -> None:
        for serial, kind, key, before in events:
            self._before.setdefault(serial, {}).setdefault(Step(kind, key), before)

    def add_early(self, root: str, path: Path, before: dict[Step, Any]) -> None:
        """Adds differences from before the watch began."""
        self._early.append((root, path, before))

    def has(self, serial: int, step: Step) -> bool:
        return step != _CONTENTS and step in self._before.get(serial, ())

    def note_import(self, events: Iterable[Event]) -> None:
        """What an import adds to a changed list, it adds in a rank too. Any other changed place stays changed."""
        for serial, kind, _, before in events:
            if kind == "contents" and (first_contents := self._before.get(serial, {}).get(_CONTENTS)) is not None:
                had = {address for address, _ in before}
                if (holder := self.holder_of(serial)) is not None:
                    first_contents += [(id(item), item) for item in holder.owner if id(item) not in had]

    def remove(self, serial: int, step: Step) -> None:
        self._before.get(serial, {}).pop(step, None)

    def remove_at(self, root: str, path: Path) -> None:
        for holder in self.holders():
            if (holder.root, holder.path) == (root, path[:-1]):
                holder.before.pop(path[-1], None)

    def holders(self) -> list[Holder]:
        holders = [holder and holder._replace(is_early=True) for holder in (holder_at(*early) for early in self._early)]
        holders += (self.holder_of(serial) for serial, before in self._before.items() if before)
        return [part for holder in holders if holder is not None for part in _writable(holder)]

    def forget_the_dropped(self) -> None:
        """Call it after a thorough look, which has found the way to every object that a module still holds."""
        self._before = {
            serial: steps for serial, steps in self._before.items() if self._watch.place_of_serial(serial) is not None
        }

    def holder_of(self, serial: int) -> Holder | None:
        if (place := self._watch.place_of_serial(serial)) is None:
            return None
        return holder_at(place[0], tuple(map(Step._make, place[1])), self._before.get(serial, {}))


def _writable(holder: Holder) -> Iterator[Holder]:
    """A change inside a tuple, a bound method or the like counts as a new value at the place that holds that."""
    if not issubclass(type(holder.owner), tuple) and all(step.kind != "referent" for step in holder.before):
        yield holder
    elif holder.path:
        outer = holder._replace(path=holder.path[:-1], line=holder.line[:-1], before={holder.path[-1]: Mark.UNKNOWN})
        yield from _writable(outer)


def holder_at(root: str, path: Path, before: dict[Step, Any]) -> Holder | None:
    # Another thread may have changed the way since the look.
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        line: list[Any] = [sys.modules[root]]
        for step in path:
            line.append(read(line[-1], step))
        return None if line[-1] is Mark.ABSENT else Holder(root, path, line, before)
    return None
