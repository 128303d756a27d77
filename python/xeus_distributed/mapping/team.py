"""Who shares a map, and where it keeps its batches."""

from __future__ import annotations

import abc
import array
import collections
import contextlib
import dataclasses
import heapq
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from ..common.cell_format import Resuming

_SAMPLED_ITEMS = 64


class Claim(NamedTuple):
    """The answer to a rank that asks for more batches, with how many items all ranks have done and failed so far."""

    first: int
    """The place of the first batch that the caller has got."""
    done: int
    failed: int


class Excused(NamedTuple):
    """A map that took a named run's batches, although its function read other values."""

    name: str
    resume: str
    function: str
    inputs: list[str]


class Repeats:
    """Counts the maps of one function that had most of the same items, so that mending an item changes no count."""

    def __init__(self) -> None:
        self._by_item: collections.Counter[int] = collections.Counter()
        self._with_failures: collections.Counter[int] = collections.Counter()
        """By the digest of all the items. After such a map, one with mended items is a second try and no repeat."""

    def count(self, digests: array.array[int]) -> int:
        counts = sorted(self._by_item[digest] for digest in _sample_of(digests))
        return counts[len(counts) // 2] + self._with_failures[hash(digests.tobytes())]

    def add(self, digests: array.array[int], is_complete: bool) -> None:
        if is_complete:
            self._by_item.update(_sample_of(digests))
        else:
            self._with_failures[hash(digests.tobytes())] += 1


def _sample_of(digests: array.array[int]) -> set[int]:
    """The smallest digests are those of the same items, in whatever order they come."""
    return set(heapq.nsmallest(_SAMPLED_ITEMS, digests))


class CellMaps:
    """What the maps of one cell know of each other."""

    def __init__(self, cell: str) -> None:
        self.cell = cell
        self.count = 0
        self.with_failures: set[str] = set()
        """The names of the maps that lack some result. The cell's later maps may take over only from these."""
        self.repeats: dict[int, Repeats] = {}
        """By the digest of a function, both as a map found it and as that map left it."""
        self.stands_for: dict[tuple[str, str], set[str]] = {}
        """By label and digest of an input whose generators a take-over has branched: its digests in the earlier map."""
        self.excused: list[Excused] = []
        self._first: dict[str, str] = {}
        self._varying: set[str] = set()

    def varying_with(self, state: dict[str, str]) -> list[str]:
        """Notes one more map's inputs, and returns the labels of those that have differed among the cell's maps."""
        self._varying.update(
            label for label, digest in state.items() if self._first.setdefault(label, digest) != digest
        )
        return sorted(self._varying)


@dataclasses.dataclass
class ResumedWork:
    """The work of the running cell with `resume=on`, and where its maps keep their batches."""

    plan: Resuming
    store: str
    run: str
    run_folder: Callable[[], str]
    has_map: bool = False


_resumed: list[ResumedWork] = []


@contextlib.contextmanager
def resuming(work: ResumedWork) -> Iterator[None]:
    """In the block, each map of a cell with `resume=on` takes over the batches of that work's earlier runs."""
    _resumed.append(work)
    try:
        yield
    finally:
        _resumed.pop()


def resumed_work() -> ResumedWork | None:
    """For a map, of which the work then knows."""
    for work in _resumed:
        work.has_map = True
    return _resumed[-1] if _resumed and _resumed[-1].plan["work"] else None


class Team(abc.ABC):
    """The processes that share a map: how they meet and claim batches, and where they store them.

    The methods of this base are those of a single process.
    """

    rank = node = trial = 0
    attempt = 0
    """How many restarts there have been."""

    def __init__(self, run: str, maps: CellMaps) -> None:
        self.run, self.maps = run, maps
        self.on_received: Callable[[int, bytes], None] = lambda sender, content: None
        self._counts = Claim(0, 0, 0)

    def meet(self, facts: dict[str, Any], is_opening: bool = False) -> dict[int, dict[str, Any]]:
        """Waits for every rank, and returns the facts of each."""
        if is_opening:
            self._counts = Claim(0, 0, 0)
        return {self.rank: facts}

    def claim(self, count: int, done: int = 0, failed: int = 0) -> Claim:
        """Takes the next `count` batches, and adds the items that the caller has finished since its last claim."""
        first, so_far = self._counts.first, self._counts
        if count or done or failed:
            self._counts = so_far = Claim(first + count, so_far.done + done, so_far.failed + failed)
        return so_far._replace(first=first)

    def pass_on(self, ranks: list[int], content: bytes) -> None:
        raise NotImplementedError("a process that works alone has no other nodes")

    @abc.abstractmethod
    def directory(self) -> str:
        """The notebook's working directory."""

    def digest_of_edits(self) -> str:
        """Stands for what the notebook has changed in modules, which a function may depend on through any library."""
        return "".join(read() for read in _readers_of_edits)

    def arguments(self) -> list[str]:
        return sys.argv[1:]

    def given_variables(self) -> Iterable[str]:
        """The names of the variables that `env=` has set."""
        return ()

    def settings(self, resume: bool | str) -> list[Any]:
        """What tells this trial or call from others that run the same code."""
        return []

    @abc.abstractmethod
    def stores(self) -> list[str]:
        """The folders that hold earlier runs."""

    def stores_to_read(self) -> list[str]:
        work = resumed_work()
        return self.stores() + ([work.plan["earlier_store"]] if work and work.plan["earlier_store"] else [])

    @abc.abstractmethod
    def run_folder(self) -> str:
        """Raises `Refusal` or `OSError` if there can be none."""

    @abc.abstractmethod
    def when_delivered(self, drop_batches: Callable[[], None]) -> None:
        """Calls the function once the map's result no longer depends on its stored batches."""


_readers_of_edits: list[Callable[[], str]] = []
_of_rank: Callable[[], Team | None] = lambda: None  # noqa: E731


def find_in_ranks_with(find: Callable[[], Team | None]) -> None:
    global _of_rank
    _of_rank = find


def of_rank() -> Team | None:
    return _of_rank()


def read_edits_with(read: Callable[[], str]) -> None:
    _readers_of_edits[:] = [read]
