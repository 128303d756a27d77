"""The job whose ranks are a split cell's helpers."""

from __future__ import annotations

import time
from collections.abc import Callable

from IPython.core.error import UsageError

from ... import _core
from ...splitting.errors import HelperLost
from ...transfer import standard
from ..cell import Cell
from ..environment import environment
from ..notebook import Notebook
from ..sending import outgoing

_TEXT = "import torch\nfrom xeus_distributed.splitting.helper.serving import serve\nserve({!r})\n"
_LOOK_EVERY = 0.05


class _ServingCell(Cell):
    """An ordinary cell, so the ranks get the notebook's set-ups and changes to modules. Nobody waits for its end."""

    has_run_folder = False
    running: _core.RunningCell | None = None

    def _launch(self, selection: outgoing.Selection, request: _core.Request) -> None:
        self.running = self._notebook.session.start(request, "", False)


class Helpers:
    """Starts and stops a split cell's helpers, as `splitting.crew.Job` asks. Their output goes only to their logs."""

    def __init__(self, notebook: Notebook, options: _core.Options, note_plain_code: Callable[[], None]) -> None:
        self._notebook, self._options, self._note_plain_code = notebook, options, note_plain_code
        self._running: _core.RunningCell | None = None
        self._looked_at = 0.0
        self._why_ended = ""
        self.early_imports: list[str] | None = None
        self.has_logs = False
        self.gpus: list[str] = []

    def plan(self, gpu: int | None) -> tuple[int, bool]:
        self._options.notebook_gpu = gpu
        count, have_own_gpus, self.gpus = _core.plan_helpers(self._options, environment())
        return count, have_own_gpus

    def start(self, gpu: int | None, address: str) -> None:
        self._options.notebook_gpu = gpu
        self._note_plain_code()
        try:
            body = self._notebook.bodies.read(_TEXT.format(address), has_magic_line=False)
            (cell := _ServingCell(self._notebook, self._options, body)).run()
        except (UsageError, _core.Refusal) as error:
            raise HelperLost(f"it could not be started ({error})") from None
        finally:
            standard.forget_stand_ins()
        self._running, self.early_imports = cell.running, cell.early_imports

    def why_ended(self) -> str:
        if self._running is not None and time.monotonic() > self._looked_at + _LOOK_EVERY:
            self._looked_at = time.monotonic()
            if self._running.wait(0)[1]:
                self.stop()
        return self._why_ended

    def new_folder(self) -> str:
        return self._notebook.session.new_folder(environment())

    def stop(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            outcome = self._notebook.session.finish(running, True)
            self._why_ended = "its job ended" if outcome.error is None else outcome.error.headline
            self.has_logs = any(task.pid for task in outcome.tasks)
