"""A map outside a rank, which is a run of its own for as long as it is unfinished, unless its cell has `resume=on`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from pathlib import Path

from .. import _core
from ..common import stores
from ..common.cell_format import new_run_notes, notes_as_text
from .team import CellMaps, Team, resumed_work


@functools.lru_cache(maxsize=1)
def _maps_in(_cell: object) -> CellMaps:
    return CellMaps(os.urandom(8).hex())


class Alone(Team):
    """The team of a map that one process runs by itself, as in a plain cell or a script."""

    def __init__(self, label: str) -> None:
        self._label, self._notes = label, new_run_notes("map")
        self._work = resumed_work()
        super().__init__(
            self._work.run if self._work else self._notes["id"],
            _maps_in(getattr(stores.running_shell(), "execution_count", None)),
        )

    def directory(self) -> str:
        return os.getcwd()

    def arguments(self) -> list[str]:
        """`sys.argv`'s arguments, unless they are those that started the kernel, which name its connection file."""
        arguments = super().arguments()
        with contextlib.suppress(OSError):
            started_with = os.fsdecode(Path("/proc/self/cmdline").read_bytes()).split("\0")[:-1]
            if stores.running_shell() is not None and started_with[-len(arguments) :] == arguments:
                return []
        return arguments

    def stores(self) -> list[str]:
        with contextlib.suppress(_core.Refusal):
            return [self._work.store if self._work else stores.configured().folder]
        return []

    def run_folder(self) -> str:
        if self._work is not None:
            return self._work.run_folder()
        name, text = self._notes["id"], notes_as_text(self._notes, f"map({self._label}, ...)")
        return os.path.realpath(_core.folder_of_run(stores.configured(), name, name, text).folder)

    def when_delivered(self, drop_batches: Callable[[], None]) -> None:
        drop_batches()
        with contextlib.suppress(_core.Refusal):
            stores.configured().forget(self.run)
