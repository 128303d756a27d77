"""What a background job's rank does besides its cell: it counts steps, and takes cells with `into=`."""

from __future__ import annotations

import signal
import threading
from typing import Any

from ... import _core
from ...common.cell_format import Description
from .. import messages
from .inner_cell import InnerCell
from .inner_names import InnerNames
from .steps import Steps


class Background:
    """Takes the supervisor's orders about cells with `into=`, and holds what those cells share."""

    def __init__(self, folder: str, values: dict[str, Any]) -> None:
        self.is_stopping = threading.Event()
        self._folder = folder
        self._names = InnerNames(values)
        self._steps = Steps(self._names.at_each_step)
        self._inner: InnerCell | None = None

    def prepare(self) -> None:
        """Starts counting steps. Call it on the main thread, before the job's cell."""
        signal.signal(_core.INNER_INTERRUPT_SIGNAL, self._interrupt_inner_cell)
        self._steps.start_counting()

    def _interrupt_inner_cell(self, *_: object) -> None:
        if self._inner is not None:
            self._inner.interrupt()

    def start_inner_cell(self, order: messages.RunCell, description: Description) -> None:
        self._inner = InnerCell(order, description, self._folder, self._names)
        self._inner.start(self._steps, self.is_stopping)

    def obey(self, order: messages.WaitAtStep | messages.CarryOn) -> None:
        self._steps.obey(order)
