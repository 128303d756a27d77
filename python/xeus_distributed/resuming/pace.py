"""When a resume point is due, and when the training has to end."""

from __future__ import annotations

import math
import os
import time

_LEAST_SPACING = 5
_WORK_FOR_A_POINT = 200
"""While points are this much quicker than the training between them, they come sooner than autosaves do."""
_LEAST_WORK_FOR_A_POINT = 50
_FREE_SECONDS = 1


class Pace:
    """Spaces resume points by what the last one cost, and knows the time left until `stop_after=`."""

    def __init__(self, minutes: float | None, deadline: float | None) -> None:
        """`deadline` is a time of the wall clock."""
        self._interval = 60 * (minutes or 10)
        self._began_at = self._saved_at = time.monotonic()
        self._deadline = math.inf if deadline is None else self._began_at + deadline - time.time()
        end = os.environ.get("SLURM_JOB_END_TIME", "")
        self._end_of_job = self._began_at + int(end) - time.time() if end.isdecimal() else math.inf
        self.cost = self._spent = 0.0
        """`cost` is how long the training stood still for the last point. `_spent` sums points and observations."""

    def note_point(self, seconds: float, is_turn: bool) -> None:
        self.cost, self._spent = seconds, self._spent + seconds
        if is_turn:
            self._saved_at = time.monotonic()

    def hurry(self) -> None:
        """Makes a point due."""
        self._saved_at -= max(self._interval, _LEAST_WORK_FOR_A_POINT * self.cost)

    def note_observation(self, seconds: float) -> None:
        self._spent += seconds

    def can_afford_more(self) -> bool:
        return self._spent < _FREE_SECONDS + (time.monotonic() - self._began_at) / 100

    def is_worth_a_point(self, seconds: float) -> bool:
        """Whether a point pays for itself by sparing a later run so many seconds of training."""
        return seconds >= min(self._interval, _WORK_FOR_A_POINT / 2 * self.cost)

    def is_long(self, seconds: float) -> bool:
        """Whether a training of that length would have had a point."""
        return seconds > min(self._interval, _LEAST_SPACING)

    def seconds_to_point(self) -> float:
        spacing = min(self._interval, max(_LEAST_SPACING, _WORK_FOR_A_POINT * self.cost))
        if self._interval >= 60:
            spacing = max(spacing, _LEAST_WORK_FOR_A_POINT * self.cost)
        last_chance = self._end_of_job - _LEAST_SPACING - 3 * self.cost
        due_at = min(
            self._saved_at + spacing, last_chance if self._saved_at < last_chance - _LEAST_SPACING else math.inf
        )
        return due_at - time.monotonic()

    def seconds_to_stop(self) -> float:
        return self._deadline - self.cost - time.monotonic()
