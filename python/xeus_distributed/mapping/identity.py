"""What a map was: the note that is stored beside its batches, and that a later map compares itself with."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hmac
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..common.digest_key import keyed_digest
from ..state import settings
from ..transfer.fingerprints import exact
from ..transfer.garbage import collection_paused
from .team import Team, resumed_work

NOTE = "note.json"
_UNREADABLE = "?"
_AROUND = "the process's "
"""The start of the label of an input that is no variable of the function."""

State = dict[str, str]
"""By label, a digest of each input of a function at one moment."""


@dataclasses.dataclass
class Note:
    """Describes a map's function and its inputs. It is stored as JSON, for a later map to compare itself with."""

    run: str
    """The run's id, which a background job keeps when a later job takes its name."""
    cell: str
    """Tells the attempts of a run apart, and the plain cells of a kernel."""
    directory: str
    settings: str
    """A digest of a trial's item, or of a call's settings."""
    is_batched: bool
    name: str
    """The function's name. It helps to tell a run's maps apart, where `resume=` names that run."""
    states: list[State]
    """The function as the map found it, and as using it left it, also in the maps that this one took over from."""
    repeat: int = 0
    """How many earlier maps of the cell had this function and most of these items. They may have had other seeds."""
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
        """The labels of the inputs whose digests this map has never seen. Renaming a function changes none."""
        labels = {**own_part_of(now), **own_part_of(self.states[0])}
        if any(list(own_part_of(state).values()) == list(own_part_of(now).values()) for state in self.states):
            labels = {}
        # Which libraries are loaded differs between a notebook and its ranks, and is no reason to compute again.
        around = [label for label in now if label.startswith(_AROUND) and any(label in state for state in self.states)]
        return [
            label for label in (*labels, *around) if all(state.get(label) != now.get(label) for state in self.states)
        ]


def own_part_of(state: State) -> State:
    return {label: value for label, value in state.items() if not label.startswith(_AROUND)}


def surroundings(team: Team) -> list[exact.Input]:
    """What any code may read without having a variable for it."""
    variables = {name: os.environ.get(name) for name in sorted(team.given_variables())}
    by_name = {"`sys.argv`": team.arguments(), "`env=`": variables, **dict(settings.deciding_results())}
    by_name["changes to modules"] = team.digest_of_edits()
    with contextlib.suppress(OSError):
        by_name["working directory"] = "" if resumed_work() else os.getcwd()
    return [exact.Input(_AROUND + name, value) for name, value in by_name.items()]


def read(function: Any, more: Iterable[exact.Input]) -> tuple[State, dict[str, Any]]:
    """The function's state, and the random generators among its inputs."""
    with collection_paused():
        inputs, generators = exact.of_function(function, more)
    state = {
        label: digest(contents) + ("" if is_whole else _UNREADABLE) for label, (contents, is_whole) in inputs.items()
    }
    return state, generators


def unreadable_in(state: State) -> list[str]:
    return [label for label, value in state.items() if value.endswith(_UNREADABLE)]


def digest(data: bytes) -> str:
    """A digest for storing. It is keyed, since an input may be a password. Without a key it is random."""
    # A later session may lack this machine's key, so work with `resume=on` has a key of its own.
    if (work := resumed_work()) is not None:
        return hmac.new(work.plan["key"].encode(), data, "sha256").hexdigest()[:16]
    try:
        return keyed_digest(data)[:16]
    except OSError:
        return os.urandom(8).hex()


def name_of(function: Any) -> str:
    while type(function) is functools.partial:
        function = function.func
    return str(getattr(function, "__qualname__", type(function).__qualname__))
