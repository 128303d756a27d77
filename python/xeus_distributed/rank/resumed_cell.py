"""Runs a rank's cell that has `resume=on` or `stop_after=`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from .. import _core
from ..common import place
from ..common.cell_format import PARTIAL, Description
from ..resuming.course import Course
from ..resuming.rewriting import Rewriter
from ..resuming.team import Team
from . import frameworks, link, messages
from .results.run_folder import RunFolder
from .training.step_clock import StepClock


class ResumingTeam(Team):
    """Lets the ranks of a resumable cell share facts and agree on decisions, through the supervisor."""

    def __init__(self, cell: int, is_trial: bool, clock: StepClock) -> None:
        self._cell, self._clock, self.is_trial, self.is_first = cell, clock, is_trial, place.rank == 0

    def note_skipped(self, steps: int) -> None:
        self._clock.skipped += steps

    def meet(self, facts: Any) -> list[Any]:
        if place.world_size == 1:
            return [facts]
        return [answer["facts"] for _, answer in sorted(link.cell().team.meet({"facts": facts}).items())]

    def decide(self, topic: str, proposal: Any) -> Any:
        return proposal if place.world_size == 1 else link.decide(self._cell, topic, proposal)

    def collectives(self) -> int:
        collectives = frameworks.loaded_collectives()
        if collectives is None or place.world_size == 1:
            return 0
        return hash((collectives.started_at_ns, *collectives.calls_so_far().values()))


def run(
    description: Description,
    order: messages.RunCell,
    folder: RunFolder,
    clock: StepClock,
    values: dict[str, Any],
    execute: Callable[[Rewriter], None],
) -> bool:
    """Returns whether the results are partial."""
    plan = description["resuming"]
    assert plan is not None and description["run"] is not None
    course = Course(plan, description["run"], folder, ResumingTeam(order.cell, order.trial is not None, clock))
    with course.running():
        if order.trial is None:
            execute(course.rewriter(description["file"]))
        else:
            course.run_trial(lambda: execute(course.rewriter(description["file"])), values, description["gather"])
    if course.is_partial:
        # A background job's results may go to any later kernel. A run may also have no store.
        with contextlib.suppress(_core.Refusal):
            folder.job().add_word(PARTIAL, str(place.rank))
    return course.is_partial
