"""The random draws of a loop's iterator, which a later run has to repeat as it fetches the finished turns' items."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

from .state import draws

_MOST_BYTES = 256 << 20

Stored = tuple[list[Any], bytes]
"""The generator objects, and the pickled entries that name them by their places in that list."""


class FetchLog:
    """The generators' states before each fetch that has drawn.

    What an iterator draws may outlast its item, as in `itertools.cycle`, a shuffle buffer or a loader that reads ahead.
    An entry leaves out the generators that are where the last such fetch left them, so most loops need very few.
    """

    def __init__(self, generators: list[Any]) -> None:
        self._generators, self._entries = generators, io.BytesIO()
        self._states: dict[str | int, tuple[Any, Any]] = {}
        """Each generator's state after its mark, as last read."""
        self._left: dict[str | int, Any] = {}
        self._latest: tuple[int, dict[str | int, Any]] | None = None

    @property
    def is_full(self) -> bool:
        return self._entries.tell() > _MOST_BYTES

    def _marks(self) -> dict[str | int, Any]:
        marks: dict[str | int, Any] = {name: draws.mark_of(name) for name in draws.libraries()}
        marks.update(enumerate(map(draws.mark_of, self._generators)))
        return marks

    def _source(self, key: str | int) -> Any:
        return key if isinstance(key, str) else self._generators[key]

    def watch(self, turn: int, fetch: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        before = self._marks()
        for key, mark in before.items():
            if key not in self._states or self._states[key][0] != mark:
                self._states[key] = mark, draws.state_of(self._source(key))
        item = fetch()
        if (after := self._marks()) != before:
            states = {key: self._states[key][1] for key in before}
            if moved := {key: states[key] for key, mark in before.items() if self._left.get(key) != mark}:
                pickle.dump((turn, moved), self._entries)
            self._left, self._latest = after, (turn, states)
        return item

    def stored(self) -> Stored:
        """The latest entry is whole, since a data set that the turns have changed may draw more or less in a replay."""
        return self._generators, self._entries.getvalue() + (pickle.dumps(self._latest) if self._latest else b"")

    def replay(self, stored: Stored, turns: int) -> Iterator[int]:
        """Takes an earlier run's entries over. Gives each turn once the generators are ready for its fetch."""
        generators, entries = stored
        known = set(map(id, generators))
        self._generators = [*generators, *(own for own in self._generators if id(own) not in known)]
        self._entries.write(entries)
        reader, turn = io.BytesIO(entries), 0
        while reader.tell() < len(entries):
            drawing_turn, states = pickle.load(reader)
            yield from range(turn, drawing_turn)
            turn = drawing_turn
            for key, state in states.items():
                draws.set_state(self._source(key), state)
        yield from range(turn, turns)
