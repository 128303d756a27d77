"""`resume=on` and `stop_after=` in a split cell."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..common.cell_format import Resuming, RunPlace
from ..rank.results.run_folder import RunFolder
from ..resuming.course import Course
from ..resuming.team import Team

if TYPE_CHECKING:
    from .patching import PatchedTorch


class _NotebookWithHelpers(Team):
    """A split cell as resuming sees it: one process, whose history decides which calls are shared."""

    patched: PatchedTorch | None = None
    skipped = 0

    def note_skipped(self, steps: int) -> None:
        self.skipped += steps

    def arithmetic(self) -> str:
        return "" if self.patched is None else self.patched.sharer.describe_crew()

    def history(self, models: list[Any]) -> Any:
        return self.patched and (self.patched.gate.histories(models), self.patched.relay.history())

    def go_on_from(self, history: Any) -> None:
        if history is not None and self.patched is not None:
            self.patched.gate.go_on_from(history[0])
            self.patched.relay.go_on_from(history[1])


class SplitCourse(Course):
    """Follows a split cell's loops, and keeps what the gate and the relay have learnt with each resume point."""

    def __init__(self, plan: Resuming, place: RunPlace, text: str) -> None:
        self._notebook = _NotebookWithHelpers()
        super().__init__(plan, place, RunFolder(place, text), self._notebook)

    def skipped_steps(self) -> int:
        return self._notebook.skipped

    def follow(self, patched: PatchedTorch) -> None:
        self._notebook.patched, patched.lift_others = patched, self.patches.lifted
