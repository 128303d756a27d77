"""What the extension keeps in one kernel. It follows the plain cells, and runs the distributed ones."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from ... import _core
from ...changes.plain_cells import PlainCells
from ...changes.tracker import Tracker
from ...common.cell_format import CALL_LABEL
from ...common.installed import PACKAGE_FOLDER
from ...errors import error_of
from ...mapping import team
from ...state import generators, settings
from ...transfer import references, standard
from ...transfer.frameworks import training_arguments
from ..environment import environment
from ..standby.following import NotebookImports
from ..standby.forecast import Forecast
from ..text.expansion import expander, unfilled
from .accelerate_configs import AccelerateConfigs
from .automatic import Automatic
from .bare_calls import is_bare_call
from .hints import Hints
from .post_mortem import PostMortem

if TYPE_CHECKING:
    from ..cell import Cell
    from ..notebook import Notebook
    from ..text.body import Body

_STANDBY_SECONDS = 600


class KernelState:
    """The extension's state in one kernel: the core's session, the groups, and what plain cells have changed.

    IPython's events keep it up to date, and the magics run their cells through it.
    """

    def __init__(self, shell: Any) -> None:
        self.shell = shell
        settings.watch()
        transform = shell.input_transformer_manager.transform_cell
        self.cells = PlainCells(shell.user_ns, transform, shell.history_manager.input_hist_parsed)
        generators.watch(self.cells.typed)
        training_arguments.watch()
        standby_seconds = float(os.environ.get("XEUS_DISTRIBUTED_STANDBY_SECONDS", _STANDBY_SECONDS))
        self.session = _core.Session(os.fsencode(os.path.join(PACKAGE_FOLDER, "xdistributed-agent")), standby_seconds)
        self.first_environment = dict(os.environ)
        self.last_cell: Any = None
        self.automatic, self.post_mortem = Automatic(shell), PostMortem(self.session)
        self._tracker = Tracker(self.cells)
        self._imports = NotebookImports(self._tracker.imports)
        self.forecast = Forecast(self.session, self._imports, shell.user_ns)
        self._accelerate = AccelerateConfigs(shell.user_ns)
        self._pid = os.getpid()
        self._groups: dict[str, Any] = {}
        self._hints = Hints(shell.user_ns, self.session.has_group, self._has_saved)
        self._begun: Any = None
        """IPython's description of the cell that began last."""
        self._is_only_ours = self._is_bare_call = False
        self._is_splitting = False
        self._has_called_ours = False
        """Whether this plain cell has run a distributed cell, so that its text no longer shows who assigned last."""
        self._executions = 0
        """How often the shell has begun to run code since the last cell began. A widget's callback counts too."""
        shell.events.register("pre_execute", self._before_execution)
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)
        atexit.register(self._close)
        team.read_edits_with(self._digest_of_edits_now)

    def is_in_kernel(self) -> bool:
        """Whether this process is the kernel, and not a fork of it."""
        return os.getpid() == self._pid

    @contextlib.contextmanager
    def plain_errors(self) -> Iterator[None]:
        """Turns the core's refusals into errors that show no launcher frames."""
        if not self.is_in_kernel():
            raise UsageError("%%distributed cannot run in a fork of the kernel")
        try:
            yield
        except _core.GroupLost as error:
            raise error_of(error.args[0]) from None
        except (_core.Refusal, UnicodeError) as error:
            raise UsageError(str(error)) from None

    def _close(self) -> None:
        if self.is_in_kernel():
            self.session.close()

    @functools.cached_property
    def notebook(self) -> Notebook:
        # `Notebook` is imported at the first cell, to keep cloudpickle and the rest out of the kernel's start.
        from ..notebook import Notebook

        return Notebook(
            self.shell, self.session, self._tracker, self._imports, lambda: getattr(self._begun, "raw_cell", "")
        )

    def _digest_of_edits_now(self) -> str:
        self._tracker.forget()
        return self._tracker.digest_of_edits() if self.is_in_kernel() else ""

    def _has_saved(self, name: str) -> bool:
        return "notebook" in vars(self) and self.notebook.recovery.has(name)

    def _before_execution(self) -> None:
        self._executions += 1

    def _account_for_code_between_cells(self, own_executions: int) -> None:
        if self._executions > own_executions:
            self._is_bare_call = False
            self._after_plain_code()

    def _before_cell(self, info: Any) -> None:
        self._account_for_code_between_cells(own_executions=1)
        self._executions = 0
        # The last cell's code is accounted for here and not at its end, where a late Stop could cut that short.
        if not self._is_only_ours:
            self._after_plain_code()
        self._begun = info
        # A cell that is only ours runs none of the user's code in the notebook.
        self._is_only_ours = bool(re.match(r"%%distributed|%distributed (status|logs)\s*$", info.raw_cell))
        self._is_only_ours |= self.automatic.takes(info)
        self._is_bare_call = is_bare_call(info.raw_cell, self.shell.user_ns)
        self._has_called_ours = False
        # Front ends run code of their own as cells that are not stored.
        if info.store_history:
            self.cells.typed.append(info.raw_cell)
        if info.store_history and not self._is_only_ours:
            self.cells.begin(info.raw_cell)

    def _after_cell(self, result: Any) -> None:
        # A cell that has run other cells through the shell may have run code of its own after them.
        if self._is_only_ours and (result is None or result.info is not self._begun):
            self._is_only_ours, self._has_called_ours = False, True
        # Showing a value or an error runs its class's code.
        self._is_bare_call &= result is not None and result.success and type(result.result) in references.SCALARS
        self._hints.after_cell(result)
        if not self._is_only_ours and result is not None and result.info.store_history and self.is_in_kernel():
            self.forecast.after_plain_cell()
        if self._is_only_ours:
            return
        cell = self.cells.end(result and (result.error_before_exec or result.error_in_exec))
        if self._groups and cell is not None and result is not None and result.success and not self._has_called_ours:
            from ..text.writes import effects_of

            effects = effects_of(cell, self.shell.user_ns)
            for group in self._groups.values():
                group.copies.note_effects(*effects)
        references.release_abandoned()

    def _after_plain_code(self) -> None:
        if not self._is_bare_call:
            self._tracker.forget()
            if "notebook" in vars(self):
                self.notebook.library_state.forget()
        for group in self._groups.values():
            group.copies.after_plain_code()

    def run_cell(self, line: str, text: str, has_magic_line: bool = True, call: str = "") -> BaseException | None:
        """Runs a `%%distributed` cell, and returns its error. For a `@distributed` function, `call` is its name."""
        with expander(self.shell) as expand:
            options = self.session.parse(line.encode(), expand)
        notebook = self.notebook
        checked = notebook.bodies.read(text, bool(options.setup), has_magic_line)
        if call:
            checked = dataclasses.replace(checked, label=CALL_LABEL + call, is_call=True)
        self._account_for_code_between_cells(own_executions=0)
        # Code around a call of the magic may have changed anything.
        if not self._is_only_ours:
            self._after_plain_code()
            self._has_called_ours = True
        if options.setup:
            self._is_only_ours = False
            notebook.setups.run(options.setup, checked)
            return None
        try:
            os.getcwd()
        except FileNotFoundError:
            raise UsageError("the notebook's current directory no longer exists; change to another with %cd") from None
        if options.split:
            return self._run_split_cell(line, options, checked)
        options = self._accelerate.apply_to(options, checked.text)
        from ..text.body import with_results

        checked = with_results(checked, options, self.shell)
        cell = self.new_cell(options, checked)
        try:
            if (error := cell.run()) is not None:
                self.post_mortem.note(options, error)
            return error
        finally:
            standard.forget_stand_ins()
            if not (options.into or call):
                self.last_cell = cell.record
            self._hints.note_distributed_cell(checked.usage.stored, options, cell.launchers)
            self.forget_ended_groups()
            self.forecast.note_cell(line, options, cell.early_imports)

    def _run_split_cell(self, line: str, options: _core.Options, body: Body) -> BaseException | None:
        from ..split_cells.execution import execute

        if self._is_only_ours:
            self._is_only_ours = False
            self.cells.begin(body.text)
        return execute(self.shell, options, body, lambda: self.splitting(line, options, body, is_cell=True))

    @contextlib.contextmanager
    def splitting(self, line: str, options: _core.Options, body: Body, is_cell: bool = False) -> Iterator[Any]:
        """Shares the block's model calls with helpers, and gives the cell's `Course`.

        The block is the notebook's own code, so its errors pass through unchanged.
        """
        from ..split_cells.split_run import SplitRun

        if self._is_splitting:
            yield None
            return
        with self.plain_errors():
            self.session.check(options, environment())
            run = SplitRun(self.notebook, options, body, self._after_plain_code, is_cell)
        self._is_splitting = True
        try:
            with run:
                yield run.course
        finally:
            self._is_splitting = False
            self.forecast.note_cell(line, options, run.helpers.early_imports)

    def new_cell(self, options: _core.Options, body: Body) -> Cell:
        from ..cell import Cell

        parts = self.notebook, options, body
        is_new = not options.into and not self.session.check(options, environment())
        if options.background or options.into:
            from ..background.cells import BackgroundCell, InnerCell

            cell: Cell = InnerCell(*parts) if options.into else BackgroundCell(*parts)
        elif options.group:
            from ..groups.group_cell import GroupCell
            from ..groups.group_state import GroupState

            if is_new:
                self._groups[options.group] = GroupState(options.nodes is not None)
            cell = GroupCell(self._groups[options.group], *parts)
        else:
            cell = Cell(*parts)
        if is_new:
            cell.notices_at_launch = _core.notices_of_shared_gpus(options, environment())
        return cell

    def forget_ended_groups(self) -> None:
        self._groups = {name: group for name, group in self._groups.items() if self.session.has_group(name)}

    def names_in_ranks(self, line: str) -> set[str]:
        try:
            # The line is not expanded, because completion must not run the user's expressions.
            group = self._groups.get(self.session.parse(line.encode(errors="replace"), unfilled).group)
        except _core.Refusal:
            return set()
        return set() if group is None else set(group.rank_names)
