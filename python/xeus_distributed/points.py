"""The calls of `report` as a sequence of dictionaries, which are made only as they are read."""

from __future__ import annotations

import bisect
import heapq
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, overload

Batch = tuple[int, list[str], bytes]
"""A rank, names, and rows of doubles. A row has its order among the rank's reports, its step, and the numbers."""
Point = dict[str, Any]


class _ReportStream:
    """One rank's reports of the same names, in their order."""

    def __init__(self, rank: int, names: list[str]) -> None:
        self._rank, self._names, self._width = rank, names, len(names) + 2
        self._parts: list[memoryview[float]] = []
        self._starts = [0]

    def __len__(self) -> int:
        return self._starts[-1]

    def takes(self, names: list[str], rows: memoryview[float]) -> bool:
        """Appends the rows and returns True, if they have this stream's names and come after its last row."""
        if names != self._names or (self._parts and rows[0] <= self.order_at(len(self) - 1)):
            return False
        self._parts.append(rows)
        self._starts.append(len(self) + len(rows) // self._width)
        return True

    def _row_at(self, index: int) -> memoryview[float]:
        part = bisect.bisect_right(self._starts, index) - 1
        start = (index - self._starts[part]) * self._width
        return self._parts[part][start : start + self._width]

    def order_at(self, index: int) -> float:
        return self._row_at(index)[0]

    def count_before(self, order: float) -> int:
        return bisect.bisect_left(range(len(self)), order, key=self.order_at)

    def point_at(self, index: int) -> Point:
        return self._point(self._row_at(index))

    def _point(self, row: Sequence[float]) -> Point:
        step = int(row[1]) if row[1].is_integer() else row[1]
        return {"rank": self._rank, "step": step, **dict(zip(self._names, row[2:], strict=True))}

    def with_orders(self) -> Iterator[tuple[float, Point]]:
        rows = (row for part in self._parts for row in zip(*[iter(part)] * self._width, strict=False))
        return ((row[0], self._point(row)) for row in rows)


class Points(Sequence[Point]):
    """A run's reports, by rank and then in the order of the calls. It equals the list of the same dictionaries."""

    def __init__(self, reported: list[Batch]) -> None:
        by_rank: dict[int, list[_ReportStream]] = {}
        for rank, names, data in (batch for batch in reported if batch[2]):
            streams, rows = by_rank.setdefault(rank, []), memoryview(data).cast("d")
            if not any(stream.takes(names, rows) for stream in streams):
                streams.append(_ReportStream(rank, names))
                streams[-1].takes(names, rows)
        self._ranks = [by_rank[rank] for rank in sorted(by_rank)]
        self._starts = [0, *itertools.accumulate(sum(map(len, streams)) for streams in self._ranks)]

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[Point]:
        for streams in self._ranks:
            merged = heapq.merge(*(stream.with_orders() for stream in streams), key=operator.itemgetter(0))
            yield from (point for _, point in merged)

    @overload
    def __getitem__(self, index: int) -> Point: ...
    @overload
    def __getitem__(self, index: slice) -> list[Point]: ...
    def __getitem__(self, index: int | slice) -> Point | list[Point]:
        if isinstance(index, slice):
            wanted = range(len(self))[index]
            return list(self)[index] if len(wanted) > len(self) // 50 else list(map(self.__getitem__, wanted))
        index = range(len(self))[index]
        rank = bisect.bisect_right(self._starts, index) - 1
        return _point_among(self._ranks[rank], index - self._starts[rank])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Points) and len(self) == len(other) and all(map(operator.eq, self, other))

    def __add__(self, other: Sequence[Point]) -> list[Point]:
        return [*self, *other]

    def __reduce__(self) -> Any:
        return list, (list(self),)

    def __repr__(self) -> str:
        return repr(list(self)) if len(self) <= 1000 else f"[{self[0]}, … {len(self) - 2:,} more …, {self[-1]}]"


def _point_among(streams: list[_ReportStream], index: int) -> Point:
    """The report at `index` among all of one rank's streams, found by bisecting the reports' orders."""
    if len(streams) == 1:
        return streams[0].point_at(index)
    first = int(min(stream.order_at(0) for stream in streams))
    last = int(max(stream.order_at(len(stream) - 1) for stream in streams))
    orders = range(first, last + 1)
    beyond = bisect.bisect_right(orders, index, key=lambda at: sum(stream.count_before(at) for stream in streams))
    order = orders[beyond - 1]
    counts = [(stream, stream.count_before(order)) for stream in streams]
    tied = [(stream, count) for stream, count in counts if count < len(stream) and stream.order_at(count) == order]
    stream, count = tied[index - sum(count for _, count in counts)]
    return stream.point_at(count)
