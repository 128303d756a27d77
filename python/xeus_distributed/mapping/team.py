"""Who shares a map, and where it keeps its batches."""

from __future__ import annotations

import abc
import collections
from collections.abc import Callable
from typing import Any, NamedTuple


class Claim(NamedTuple):
    first: int
    """The place of the first batch that the caller has got."""
    done: int
    failed: int


class Team(abc.ABC):
    """This base shares with nobody."""

    rank = node = 0
    attempt = 0
    """How many restarts there have been."""
    may_restart = False

    def __init__(self) -> None:
        self.calls: collections.Counter[str] = collections.Counter()
        """How many maps the cell has begun under each label."""
        self.on_received: Callable[[int, bytes], None] = lambda sender, content: None
        self._counts = Claim(0, 0, 0)

    def meet(self, facts: dict[str, Any], is_opening: bool = False) -> dict[int, dict[str, Any]]:
        """Waits for every rank, and returns the facts of each."""
        self._counts = Claim(0, 0, 0) if is_opening else self._counts
        return {self.rank: facts}

    def claim(self, count: int, done: int = 0, failed: int = 0) -> Claim:
        first, so_far = self._counts.first, self._counts
        if count or done or failed:
            self._counts = so_far = Claim(first + count, so_far.done + done, so_far.failed + failed)
        return so_far._replace(first=first)

    def pass_on(self, ranks: list[int], content: bytes) -> None:
        raise NotImplementedError("a process that works alone has no other nodes")

    @abc.abstractmethod
    def scope(self) -> str:
        """A text that is the same for the maps whose batches this one may take over."""

    @abc.abstractmethod
    def stores(self) -> list[str]:
        """The folders that hold earlier runs."""

    @abc.abstractmethod
    def run_folder(self) -> str:
        """Raises `Refusal` or `OSError` if there can be none."""

    @abc.abstractmethod
    def when_delivered(self, drop_batches: Callable[[], None]) -> None:
        """Calls the function once the map's result no longer depends on its stored batches."""


_of_rank: Callable[[], Team | None] = lambda: None  # noqa: E731


def find_in_ranks_with(find: Callable[[], Team | None]) -> None:
    global _of_rank
    _of_rank = find


def of_rank() -> Team | None:
    return _of_rank()
