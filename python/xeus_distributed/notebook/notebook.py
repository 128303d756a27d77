"""What the distributed cells of one kernel share."""

from __future__ import annotations

from typing import Any

from .. import _core
from .body import BodyReader
from .library_state import LibraryState
from .past_cells import PastCells
from .recovery import Recovery
from .results import Binder
from .setups import Setups


class Notebook:
    def __init__(self, shell: Any, session: _core.Session, unread_cells: list[str]) -> None:
        self.shell, self.session = shell, session
        self.bodies = BodyReader(shell)
        self.binder = Binder(shell.user_ns)
        self.recovery = Recovery(shell.user_ns, self.binder)
        self.setups = Setups(shell.user_ns)
        self.library_state = LibraryState()
        self.past_cells = PastCells(shell, unread_cells)
