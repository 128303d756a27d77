"""What a split cell says at its end: what it shared, and why the rest ran whole."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from ..common.notices import quoted

_MOST_NAMES = 3
_CALLS_BEFORE_SAYING = 8
_WORTH_SAYING = 0.01


class Account:
    """Adds up how much of a cell's arithmetic was shared, and why the rest ran whole.

    It counts floating-point operations, and only those inside a module's call.
    """

    def __init__(self) -> None:
        self.total = 0.0
        self.shared = 0.0
        self.most_pieces = 1
        self._whole_calls = 0
        self._by_module: dict[str, float] = collections.defaultdict(float)
        self._of_helpers: dict[int, float] = collections.defaultdict(float)
        self._whole: dict[tuple[str, str], float] = collections.defaultdict(float)

    @property
    def part(self) -> float:
        return min(1.0, max(0.0, self.shared / self.total)) if self.total else 0.0

    def parts_of(self, processes: int) -> list[float]:
        """Each process's fraction of the arithmetic, the notebook's first."""
        of_helpers = [self._of_helpers[helper] / max(self.total, self.shared, 1) for helper in range(1, processes)]
        return [1 - sum(of_helpers), *of_helpers]

    def add_shared(self, name: str, flops: float, sizes: Sequence[int] = (1,)) -> None:
        """`sizes` are the rows of each process, the notebook's first."""
        self.most_pieces = max(self.most_pieces, len(sizes))
        for helper, size in enumerate(sizes[1:], 1):
            self._of_helpers[helper] += flops * size / sum(sizes)
        self.shared += flops
        self._by_module[name] += flops

    def add_whole(self, name: str, reason: str, flops: float) -> None:
        self._whole[name, reason] += flops
        self._whole_calls += 1

    def has_only_run_whole(self) -> bool:
        """Whether enough calls have run whole, and none has been shared, to say so before the cell's end."""
        return self._whole_calls >= _CALLS_BEFORE_SAYING and not self._by_module

    def lines(self, place: str) -> list[str]:
        names = sorted(
            (name for name, flops in self._by_module.items() if flops > 0), key=lambda name: -self._by_module[name]
        )
        if names:
            others = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
            shared = f"shared {quoted(names[:_MOST_NAMES])}{others} over {self.most_pieces} {place}"
            headline = f"{shared}: {self.part:.0%} of the arithmetic"
        else:
            headline = "nothing was shared" + (
                "" if self._whole else ": the cell called no torch.nn.Module that has weights"
            )
        largest = sorted(self._whole.items(), key=lambda item: -item[1])[:_MOST_NAMES]
        parts = [(name, reason, flops / self.total if self.total else 1) for (name, reason), flops in largest]
        return [
            headline,
            *(
                f"{part:.0%} ran whole in `{name}`, since {reason}"
                for name, reason, part in parts
                if part >= _WORTH_SAYING
            ),
        ]
