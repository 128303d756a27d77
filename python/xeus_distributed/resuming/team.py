"""The ranks that go on together, and the folder that takes one rank's resume points."""

from __future__ import annotations

from typing import Any, Protocol

from .. import _core


class Folder(Protocol):
    """The run's folder in the store, as one rank writes its resume points into it."""

    def path(self) -> str: ...

    def job(self) -> _core.Job: ...

    def new_writer(self) -> _core.SaveWriter: ...

    def make_room(self, entry: _core.Entry, size: int) -> None: ...

    def drop_unneeded(self) -> None: ...

    def stores(self) -> list[_core.JobStore]: ...

    def new_entry(self, kind: _core.Kind) -> _core.Entry: ...


class Team:
    """How the ranks of a trial agree on points and stops. This base is for a lone process, such as a split cell's."""

    is_first = True
    is_trial = False

    def meet(self, facts: Any) -> list[Any]:
        """Waits for every rank, and returns the facts of each."""
        return [facts]

    def decide(self, topic: str, proposal: Any) -> Any:
        """Returns the proposal of the first rank that came to the topic. It waits for no other rank."""
        return proposal

    def collectives(self) -> int:
        """Changes whenever this rank has taken part in a collective."""
        return 0

    def note_skipped(self, steps: int) -> None:
        """Takes the number of steps that a point has just stood in for, which saves count with those that are made."""

    def arithmetic(self) -> str:
        """Differs between runs whose models draw other numbers, as split cells on other numbers of GPUs do."""
        return ""

    def history(self, models: list[Any]) -> Any:
        """What a later run has to know to compute with these modules exactly as this one will."""

    def go_on_from(self, history: Any) -> None:
        """Takes what `history` gave in the earlier run. It is called before the point's state is put back."""
