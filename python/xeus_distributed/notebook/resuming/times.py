"""Knows the values that only tell sessions apart: `START = time.time()`, a dated folder, a temporary one, a UUID."""

from __future__ import annotations

import datetime
import os
import re
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_DAY = 86_400
_RANDOM_UUID = r"\b[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}\b"


class Times:
    """Replaces this session's times and made-up names by constants, so that they do not count as changed inputs."""

    def __init__(self, earlier_starts: Iterable[float]) -> None:
        """A typed name may hold the date of an earlier run, and has to be read as it was then."""
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        self._now = time.time()
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK") + 1
        self._began_at = self._now - age
        self._stopwatch = time.monotonic() - age, time.monotonic()
        moments = [start - ago for start in (*earlier_starts, self._now) for ago in (0, _DAY)]
        dates = {time.strftime(r"%Y\D?%m\D?%d", time.localtime(moment)) for moment in moments}
        seconds = {rf"(?<!\d){int(moment) // 100_000}\d{{5}}(?!\d)" for moment in moments}
        self._in_texts = re.compile("|".join(dates | seconds))
        self._made_up_names = re.compile(rf"{_RANDOM_UUID}|^{re.escape(tempfile.gettempdir())}/tmp\w{{8}}\b")

    def without_time(self, value: Any) -> Any:
        if type(value) in (int, float):
            return "a time" if self._is_time(value) else value
        if type(value).__name__ == "ndarray" and value.dtype == float and value.size:
            return "a time" if all(self._is_time(float(number)) for number in value.flat) else value
        if type(value) is datetime.datetime:
            return "a time" if self._began_at - _DAY <= value.timestamp() <= self._now + _DAY else value
        if type(value) is not str:
            return value
        value = self._made_up_names.sub("a new name", value)
        return re.sub(r"\d+", "0", value) if self._in_texts.search(value) else value

    def _is_time(self, number: float) -> bool:
        if self._began_at <= number <= self._now:
            return True
        # `perf_counter()` gives small numbers on a new machine. A typed one has fewer decimals, a computed one more.
        return self._stopwatch[0] <= number <= self._stopwatch[1] and round(number, 4) != number == round(number, 9)
