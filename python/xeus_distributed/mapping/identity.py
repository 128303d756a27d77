"""What a map was: the note that is stored beside its batches, and that a later map compares itself with."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..common.digest_key import keyed_digest
from ..transfer.fingerprints import exact
from ..transfer.garbage import collection_paused

NOTE = "note.json"
_UNREADABLE = "?"

State = dict[str, str]
"""By label, a digest of each input of a function at one moment."""


@dataclasses.dataclass
class Note:
    run: str
    """The run's id, which a background job keeps when a later job takes its name."""
    cell: str
    """Tells the attempts of a run apart, and the plain cells of a kernel."""
    directory: str
    settings: str
    """A digest of a trial's item, or of a call's settings."""
    is_batched: bool
    name: str
    """The function's name. It only tells the maps of a run apart that the user has asked for by its name."""
    states: list[State]
    """The function as the map found it, and as using it left it, also in the maps that this one took over from."""
    repeat: int = 0
    """How many earlier maps of the cell had the same function and items. They may have read other files or seeds."""
    varying: list[str] = dataclasses.field(default_factory=list)
    """The inputs that differed among the cell's maps so far, as the model does among folds."""

    @classmethod
    def in_folder(cls, folder: Path) -> Note | None:
        """None for a map of the second format, and for a damaged note."""
        try:
            return cls(**json.loads((folder / NOTE).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def text(self) -> str:
        return json.dumps(vars(self))

    def add_states(self, states: Iterable[State]) -> None:
        self.states += [state for state in states if state not in self.states]

    def differences(self, now: State) -> list[str]:
        """The inputs that are as this map never saw them. A function that was only renamed has none."""
        if any(list(state.values()) == list(now.values()) for state in self.states):
            return []
        labels = {**now, **self.states[0]}
        return [label for label in labels if all(state.get(label) != now.get(label) for state in self.states)]


def state_of(function: Any, of_items: Iterable[exact.Input]) -> State:
    with collection_paused():
        found = exact.of_function(function, of_items)
    return {
        label: digest(contents) + ("" if is_whole else _UNREADABLE) for label, (contents, is_whole) in found.items()
    }


def unreadable_in(state: State) -> list[str]:
    return [label for label, found in state.items() if found.endswith(_UNREADABLE)]


def digest(data: bytes) -> str:
    """Keyed, since an input may be a password. Without a key it equals no other digest."""
    try:
        return keyed_digest(data)[:16]
    except OSError:
        return os.urandom(8).hex()


def name_of(function: Any) -> str:
    while type(function) is functools.partial:
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__qualname__))
