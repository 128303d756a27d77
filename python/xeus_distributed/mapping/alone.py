"""A map outside a rank, which is a run of its own for as long as it is unfinished."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
from collections.abc import Callable

from .. import _core
from ..common import stores
from ..common.cell_format import new_run_notes, notes_as_text
from .team import Team


@functools.lru_cache(maxsize=1)
def _calls_in(_cell: object) -> collections.Counter[str]:
    return collections.Counter()


class Alone(Team):
    def __init__(self, label: str) -> None:
        super().__init__()
        self.calls = _calls_in(getattr(stores.running_shell(), "execution_count", None))
        self._label, self._notes = label, new_run_notes("map")

    def scope(self) -> str:
        return os.getcwd()

    def stores(self) -> list[str]:
        with contextlib.suppress(_core.Refusal):
            return [stores.configured().folder]
        return []

    def run_folder(self) -> str:
        name, text = self._notes["id"], notes_as_text(self._notes, f"map({self._label}, ...)")
        return os.path.realpath(_core.folder_of_run(stores.configured(), name, name, text).folder)

    def when_delivered(self, drop_batches: Callable[[], None]) -> None:
        with contextlib.suppress(_core.Refusal):
            stores.configured().forget(self._notes["id"])
