"""What a cell's ranks handed over, from the cell's end until it has been bound."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ... import _core
from ...transfer.parcel import Parcel


@dataclass(eq=False)
class Unbound:
    outcome: _core.Outcome
    options: _core.Options
    label: str
    on_collected: Callable[[], None] = lambda: None
    """Called once the notebook has all that the ranks handed over."""
    bound: dict[str, Any] = field(default_factory=dict)
    bound_tasks: set[int] = field(default_factory=set)
    """The tasks whose results are whole in `bound`."""

    def results(self) -> dict[int, Parcel]:
        """The last attempt's results, by task."""
        last = self.outcome.last_attempt
        return {one.task: Parcel(one.data) for one in self.outcome.parcels if not one.is_save and one.attempt == last}

    def saves(self, reason: str) -> list[tuple[int, Parcel]]:
        """The last attempt's saves for this reason, each with its task."""
        last = self.outcome.last_attempt
        saves = ((one.task, Parcel(one.data)) for one in self.outcome.parcels if one.is_save and one.attempt == last)
        return [(task, parcel) for task, parcel in saves if parcel.header["reason"] == reason]
