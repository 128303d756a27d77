"""What this rank's optimizers have trained, under the names that hold it."""

from __future__ import annotations

import contextlib
import itertools
import re
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Container, Mapping
from types import FrameType
from typing import Any, NamedTuple

from .. import frameworks, link
from ..inner.frame_locals import FrameLocals


class Thing(NamedTuple):
    kind: str
    path: str
    value: Any


class _Call(NamedTuple):
    """Knows a function's call without keeping its variables alive. The next call's frame may have the same id."""

    frame: int
    variable: str
    value: int

    @classmethod
    def of(cls, frame: FrameType, path: str) -> _Call:
        variable = re.split(r"[.[]", path)[0]
        return cls(id(frame), variable, id(FrameLocals(frame).copy().get(variable)))

    def is_running(self) -> bool:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if id(frame) == self.frame)
        return any(self.of(frame, self.variable) == self for frame in frames)


class _Record:
    """One optimizer's parts. It keeps none of them alive, apart from those in `held`."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = weakref.ref(optimizer)
        self.parts: list[tuple[str, str, str, weakref.ref[Any]]] | None = None
        """Each part's kind, name and path. None until they have been looked for."""
        self.groups = 0
        """How many parameter groups the optimizer had when the parts were looked for."""
        self.call: _Call | None = None
        """The call whose variables hold the parts, if no global does."""
        self.held: list[Any] = []
        self.cell = 0
        """The last in which the optimizer stepped."""
        self.is_saved = False

    def models(self) -> list[Any]:
        return [value for kind, _, _, one in self.parts or () if kind == "model" and (value := one()) is not None]


class Trained:
    def __init__(self, values: Mapping[str, Any], of_notebook: Container[str]) -> None:
        self._values, self._of_notebook = values, of_notebook
        self._records: dict[int, _Record] = {}
        self._search_at = 0.0
        self._has_hooks = False
        self._on_found: Callable[[Any], None] = lambda optimizer: None
        self._before_release: Callable[[], None] = lambda: None

    def watch(self, on_found: Callable[[Any], None], before_release: Callable[[], None]) -> None:
        """`on_found` gets each new optimizer. `before_release` can still save what a function has left behind."""
        self._on_found, self._before_release = on_found, before_release

    def note_step(self, optimizer: Any, frame: FrameType) -> None:
        record = self._records.get(id(optimizer))
        if record is None or record.optimizer() is not optimizer:
            record = self._add(optimizer)
        record.cell, record.is_saved = link.cell().number, False
        is_unknown = record.parts is None or record.groups != len(optimizer.param_groups)
        if is_unknown and time.monotonic() >= self._search_at:
            self._search(record, frame)
        if record.call is not None and not record.held:
            # A function's variables end with it, and the cell may then end without anyone having pulled them.
            record.held = [one() for *_, one in record.parts or ()]

    def _add(self, optimizer: Any) -> _Record:
        """A loop may make an optimizer for each batch, so of those that are gone only each model's last is kept."""
        kept, models = [], set[int]()
        for record in reversed(self._records.values()):
            if record.optimizer() is not None or not models.issuperset(map(id, record.models())):
                kept.append(record)
                models.update(map(id, record.models()))
        self._records = {id(one.optimizer() or one): one for one in reversed(kept)}
        return self._records.setdefault(id(optimizer), _Record(optimizer))

    def _search(self, record: _Record, frame: FrameType | None) -> None:
        began_at = time.monotonic()
        try:
            record.groups = len(getattr(record.optimizer(), "param_groups", ()))
            parts = frameworks.load("trained_parts").find(record.optimizer(), self._values, frame, self._of_notebook)
            record.parts = [(one.kind, one.name, one.path, weakref.ref(one.value)) for one in parts]
            record.call = next((_Call.of(one.frame, one.path) for one in parts if one.frame is not None), None)
        except Exception as error:
            record.parts = []
            link.notice(f"what is being trained could not be found ({type(error).__name__}: {error}); name it in pull=")
        if record.call is not None:
            self.release()
            if not self._has_hooks:
                self._has_hooks = True
                frameworks.load("optimizers").call_when_memory_is_wanted(self._make_room)
        self._on_found(record.optimizer())
        # Searching takes at most a fiftieth of the time, apart from the first few searches.
        self._search_at = began_at + (50 * (time.monotonic() - began_at) if len(self._records) > 4 else 0)

    def _make_room(self) -> None:
        """Holding a model must never be why the next one does not fit."""
        if not (holding := [one for one in self._records.values() if one.held]):
            return
        if any(not one.is_saved and not (one.call and one.call.is_running()) for one in holding):
            self._before_release()
        self.release()

    def release(self) -> None:
        for record in self._records.values():
            record.held = []

    def things(self, cell: int | None) -> dict[str, Thing]:
        """What that cell, or with None any, has trained and nothing has saved. The newest gets the plain name."""
        found: dict[str, Thing] = {}
        for record in reversed(self._unsaved(cell)):
            if record.parts is None and record.optimizer() is not None:
                self._search(record, None)
            for kind, name, path, value in self._present_parts(record):
                if all(one.value is not value for one in found.values()):
                    names = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
                    found[next(one for one in names if one not in found)] = Thing(kind, path, value)
        return found

    def _present_parts(self, record: _Record) -> list[tuple[str, str, str, Any]]:
        """Since the first step, a model may have been wrapped in a larger one, or returned to a global."""
        parts = [
            (kind, name, path, value) for kind, name, path, one in record.parts or () if (value := one()) is not None
        ]
        with contextlib.suppress(Exception):
            finder = frameworks.load("trained_parts")
            if (optimizer := record.optimizer()) is not None:
                found = [
                    one for one in finder.find(optimizer, self._values, None, self._of_notebook) if one.kind == "model"
                ]
                if finder.share_of(optimizer, [one.value for one in found]) >= finder.share_of(
                    optimizer, record.models()
                ):
                    others = [one for one in parts if one[0] != "model"]
                    parts = [*((one.kind, one.name, one.path, one.value) for one in found), *others]
        names = {id(one): name for name, one in list(self._values.items()) if isinstance(name, str) and name[:1] != "_"}
        return [
            (kind, name, path, value)
            if self._values.get(name) is value or id(value) not in names
            else (kind, names[id(value)], names[id(value)], value)
            for kind, name, path, value in parts
        ]

    def _unsaved(self, cell: int | None) -> list[_Record]:
        return [one for one in list(self._records.values()) if not one.is_saved and cell in (None, one.cell)]

    def note_pulled(self, storages: Container[int]) -> None:
        """The notebook gets a value with these storages, so what lies wholly in them needs no save."""
        for record in self._unsaved(None):
            parts, optimizer = frameworks.load("trained_parts"), record.optimizer()
            stepped = parts.stepped_by(optimizer) if optimizer else []
            stepped = stepped or [one for model in record.models() for one in parts.parameters_of(model)]
            trained = [one for one in stepped if one.requires_grad] or stepped
            record.is_saved = bool(trained) and all(parts.key_of(one) in storages for one in trained)

    def note_saved(self, cell: int, things: Mapping[str, Thing]) -> None:
        """What a group's earlier cells have trained stays unsaved, unless it was among the things."""
        saved = {id(one.value) for one in things.values()}
        for record in self._unsaved(None):
            record.is_saved = record.cell == cell or not saved.isdisjoint(map(id, record.models()))

    def has_unsaved(self, cell: int | None) -> bool:
        return bool(self._unsaved(cell))
