"""Knows the values that only say when a session ran, as `START = time.time()` and a folder named after the date do."""

from __future__ import annotations

import datetime
import os
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_DAY = 86_400


class Times:
    def __init__(self, earlier_starts: Iterable[float]) -> None:
        """A typed name may hold the date of an earlier run, and has to be read as it was then."""
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        self._now = time.time()
        self._began_at = self._now - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK") - 1
        moments = [start - ago for start in (*earlier_starts, self._now) for ago in (0, _DAY)]
        dates = {time.strftime(r"%Y\D?%m\D?%d", time.localtime(moment)) for moment in moments}
        seconds = {rf"(?<!\d){int(moment) // 100_000}\d{{5}}(?!\d)" for moment in moments}
        self._in_texts = re.compile("|".join(dates | seconds))

    def without_time(self, value: Any) -> Any:
        if type(value) in (int, float):
            return "a time" if self._began_at <= value <= self._now else value
        if type(value) is datetime.datetime:
            return "a time" if self._began_at - _DAY <= value.timestamp() <= self._now + _DAY else value
        return re.sub(r"\d+", "0", value) if type(value) is str and self._in_texts.search(value) else value
