"""What the distributed cells of one kernel share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _core
from ..changes.tracker import Tracker
from .environment import configured_store, environment
from .results.binding import Binder
from .results.recovery import Recovery
from .sending.library_state import LibraryState
from .sending.setups import Setups
from .standby.following import NotebookImports
from .text.body import BodyReader

if TYPE_CHECKING:
    from .resuming.works import Works


class Notebook:
    """The shell, the core's session and the Python state that last from one distributed cell to the next."""

    def __init__(
        self,
        shell: Any,
        session: _core.Session,
        tracker: Tracker,
        imports: NotebookImports,
        text_of_running_cell: Callable[[], str],
    ) -> None:
        self._text_of_running_cell = text_of_running_cell
        self.shell, self.session, self.tracker, self.imports = shell, session, tracker, imports
        self.bodies = BodyReader(shell)
        self.binder = Binder(shell.user_ns, lambda: session.new_folder(environment()))
        self.recovery = Recovery(shell, self.binder, lambda: configured_store(session))
        self.setups = Setups(shell.user_ns, tracker)
        self.library_state = LibraryState()

    @functools.cached_property
    def works(self) -> Works:
        # Only cells with resume=on or stop_after= pay for this import.
        from .resuming.works import Works

        return Works(self.shell.user_ns, self._text_of_running_cell)
