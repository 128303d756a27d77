"""`%%distributed` and `%distributed`."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.magic import no_var_expand

from ... import _core, children
from ...changes.history import History
from ...changes.tracker import Tracker
from ...common.cell_format import POST_MORTEM
from ...common.installed import PACKAGE_FOLDER
from ...errors import RankError
from ...state import generators, settings
from ...transfer import references, sources
from ...transfer.frameworks import training_arguments
from ..environment import environment
from ..standby.forecast import Forecast
from ..text.expansion import Expand, expander, unfilled
from . import commands, completion
from .automatic import Automatic
from .first_line import join_continued, move_magic_to_top
from .hints import Hints
from .post_mortem import PostMortem

if TYPE_CHECKING:
    from ..cell import Cell
    from ..notebook import Notebook
    from ..text.body import Body

_STANDBY_SECONDS = 600
_ASKS_FOR_HELP = ("--help", "-h", "help")

_CELL_HELP = f"""Run this cell on several processes, as if the notebook so far and the cell were one torchrun script.

    %%distributed nprocs=2 init=auto pull=model

The names that the cell uses are sent to the ranks, where `rank`, `local_rank` and `world_size` are defined.
Options, with their defaults in brackets:

{_core.option_help()}"""

_LINE_HELP = f"""Look after the ranks of `%%distributed` cells.

%distributed status            groups and standby ranks, with their pids, devices and memory
%distributed stop [NAME]       end one group or background job, or else every group and standby rank
%distributed jobs              your background jobs, running and finished
%distributed attach NAME       show a job's output from its start, follow it to its end, and bind its results
%distributed forget NAME       delete a finished job's output and results
%distributed logs [RANK]       the last cell's logs
%distributed config [OPTIONS]  set defaults for later cells; `config reset` clears them
%distributed check [OPTIONS]   test the GPUs and NCCL
%distributed export FILE [-f]  write the last distributed cell as a script for torchrun
%distributed debug [RANK]      open pdb where a group's last cell failed; %debug does the same
%distributed auto on|off       run every cell on the ranks, with the defaults
%distributed recover [NAMES]   bind what the ranks saved when a cell failed, or when their copy was replaced

The options of a cell, with their defaults in brackets:

{_core.option_help()}"""


def install(shell: Any) -> None:
    """Does nothing the second time, apart from taking the names back from another extension."""
    magics = vars(shell).get("_xeus_distributed")
    if magics is None:
        magics = shell._xeus_distributed = Magics(shell)
    for kind, function in (("cell", magics.cell_magic), ("line", magics.line_magic)):
        other = shell.magics_manager.magics[kind].get("distributed")
        if other not in (None, function):
            name = "%%distributed" if kind == "cell" else "%distributed"
            owner = getattr(other, "__module__", None) or "another extension"
            print(f"[distributed] {name} belonged to {owner}; xeus_distributed has taken it over", file=sys.stderr)
        shell.magics_manager.magics[kind]["distributed"] = function


def _without_launcher_frames(show: Callable[..., None]) -> Callable[..., None]:
    """IPython shows the frames above a SyntaxError that running code raised, and for a cell's body those are ours."""

    def showsyntaxerror(filename: str | None = None, running_compiled_code: bool = False) -> None:
        show(filename, running_compiled_code and not hasattr(sys.exception(), "is_in_distributed_cell"))

    return showsyntaxerror


def _label_of(shell: Any, filename: str) -> str | None:
    # IPython 7 does not remember which cell a file is.
    format_name = getattr(shell.compile, "format_code_name", lambda _: None)
    return " ".join(parts) if (parts := format_name(filename)) else None


class Magics:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        standby_seconds = float(os.environ.get("XEUS_DISTRIBUTED_STANDBY_SECONDS", _STANDBY_SECONDS))
        self._session = _core.Session(os.fsencode(os.path.join(PACKAGE_FOLDER, "xdistributed-agent")), standby_seconds)
        self._pid = os.getpid()
        self._groups: dict[str, Any] = {}
        self._first_environment = dict(os.environ)
        self._last_cell: Any = None
        self._hints = Hints(shell.user_ns, self._session.has_group, self._has_saved)
        self._automatic, self._post_mortem = Automatic(shell), PostMortem(self._session)
        self._forecast = Forecast(self._session, shell.user_ns)
        self._is_only_ours = False
        self._has_called_ours = False
        """Whether this plain cell has run a distributed one, so that its text no longer shows who assigned last."""
        self._unread_cells: list[str] = list(shell.history_manager.input_hist_parsed)

        @no_var_expand  # type: ignore[untyped-decorator]
        def cell_magic(line: str, cell: str) -> None:
            if line.strip() in _ASKS_FOR_HELP:
                return print(_CELL_HELP)
            with self._plain_errors():
                error = self._run_cell(*join_continued(line, cell))
            if error is not None:
                raise error

        @no_var_expand  # type: ignore[untyped-decorator]
        def line_magic(line: str) -> None:
            if line.strip() in _ASKS_FOR_HELP:
                return print(_LINE_HELP)
            with self._plain_errors(), expander(shell) as expand:
                error = self._run_command(line, expand)
            if error is not None:
                raise error

        cell_magic.__doc__, line_magic.__doc__ = _CELL_HELP, _LINE_HELP
        self.cell_magic, self.line_magic = cell_magic, line_magic
        sources.label_of_own_cell = functools.partial(_label_of, shell)
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)
        shell.input_transformers_cleanup.append(move_magic_to_top)
        settings.watch()
        generators.watch(shell.history_manager.input_hist_parsed)
        training_arguments.watch()
        transform = shell.input_transformer_manager.transform_cell
        self._tracker = Tracker(History(shell.user_ns, transform, self._unread_cells))
        shell.showsyntaxerror = _without_launcher_frames(shell.showsyntaxerror)
        shell.debugger = self._post_mortem.in_place_of(shell.debugger, lambda: line_magic("debug"))
        completion.install(shell, self._names_in_ranks)
        children.install()
        atexit.register(self._close)

    def _close(self) -> None:
        if os.getpid() == self._pid:
            self._session.close()

    @contextlib.contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """Turns the core's refusals into errors that show no launcher frames."""
        if os.getpid() != self._pid:
            raise UsageError("%%distributed cannot run in a fork of the kernel")
        try:
            yield
        except _core.GroupLost as error:
            raise RankError(**error.args[0]) from None
        except (_core.Refusal, UnicodeError) as error:
            raise UsageError(str(error)) from None

    @functools.cached_property
    def _notebook(self) -> Notebook:
        # It is imported at the first cell, to keep cloudpickle and the rest out of the kernel's start.
        from ..notebook import Notebook

        return Notebook(self._shell, self._session, self._tracker, self._unread_cells)

    def _has_saved(self, name: str) -> bool:
        return "_notebook" in vars(self) and self._notebook.recovery.has(name)

    def _before_cell(self, info: Any) -> None:
        # Such a cell runs none of the user's code in the notebook.
        self._is_only_ours = bool(re.match(r"%%distributed|%distributed (status|logs)\s*$", info.raw_cell))
        self._is_only_ours |= self._automatic.takes(info)
        self._has_called_ours = False
        # Front ends run code of their own as cells that are not stored.
        if info.store_history and not self._is_only_ours:
            self._unread_cells.append(info.raw_cell)
            self._tracker.history.begin_cell(info.raw_cell)

    def _after_cell(self, result: Any) -> None:
        self._hints.after_cell(result)
        if not self._is_only_ours and result is not None and result.info.store_history and os.getpid() == self._pid:
            self._forecast.after_plain_cell()
        if self._is_only_ours:
            return
        self._tracker.history.end_cell(result and (result.error_before_exec or result.error_in_exec))
        self._after_plain_code()
        if self._groups and result is not None and result.success and not self._has_called_ours:
            from ..text.body import effects_of

            effects = effects_of(self._shell, result.info.raw_cell)
            for group in self._groups.values():
                group.copies.note_effects(*effects)
        references.release_abandoned()

    def _after_plain_code(self) -> None:
        self._tracker.forget()
        if "_notebook" in vars(self):
            self._notebook.library_state.forget()
        for group in self._groups.values():
            group.copies.after_plain_code()

    def run_automatic_cell(self) -> None:
        with self._plain_errors():
            error = self._run_cell("", self._automatic.cell, has_magic_line=False)
        if error is not None:
            raise error

    def _run_cell(self, line: str, text: str, has_magic_line: bool = True) -> BaseException | None:
        with expander(self._shell) as expand:
            options = self._session.parse(line.encode(), expand)
        notebook = self._notebook
        checked = notebook.bodies.read(text, bool(options.setup), has_magic_line)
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
        cell = self._new_cell(options, checked)
        try:
            if (error := cell.run()) is not None:
                self._post_mortem.note(options, error)
            return error
        finally:
            self._last_cell = self._last_cell if options.into else cell.record
            self._hints.note_distributed_cell(checked.usage.stored, options)
            self._forget_ended_groups()
            self._forecast.note_cell(line, options, [] if options.background else cell.leading_imports)

    def _new_cell(self, options: _core.Options, body: Body) -> Cell:
        from ..cell import Cell
        from ..groups.group_cell import GroupCell
        from ..groups.group_state import GroupState

        parts = self._notebook, options, body
        is_new = not options.into and not self._session.check(options, environment())
        if options.background or options.into:
            from ..background.cells import BackgroundCell, InnerCell

            cell: Cell = InnerCell(*parts) if options.into else BackgroundCell(*parts)
        elif options.group:
            self._groups[options.group] = (
                GroupState(options.nodes is not None) if is_new else self._groups[options.group]
            )
            cell = GroupCell(self._groups[options.group], *parts)
        else:
            cell = Cell(*parts)
        if is_new:
            cell.notices_at_launch = _core.notices_of_shared_gpus(options, environment())
        return cell

    def _forget_ended_groups(self) -> None:
        self._groups = {name: group for name, group in self._groups.items() if self._session.has_group(name)}

    def _names_in_ranks(self, line: str) -> set[str]:
        try:
            # The line is not expanded, because completion must not run the user's expressions.
            group = self._groups.get(self._session.parse(line.encode(errors="replace"), unfilled).group)
        except _core.Refusal:
            return set()
        return set() if group is None else set(group.rank_names)

    def _run_command(self, line: str, expand: Expand) -> BaseException | None:
        command, options, words = _core.parse_command(line.encode(), expand)
        if command == "status":
            print(self._session.status(environment()), end="")
            print(self._notebook.setups.describe() + self._notebook.recovery.describe(), end="")
        elif command == "recover":
            self._notebook.recovery.run_command(words)
        elif command == "stop":
            print(commands.stop(self._session, "".join(words), options))
            self._forecast.pause()
            self._forget_ended_groups()
        elif command == "auto":
            print(self._automatic.run_command(words))
        elif command == "debug":
            chosen = self._session.parse(self._post_mortem.option_line(words).encode(), unfilled)
            return self._new_cell(chosen, self._notebook.bodies.read(POST_MORTEM)).run()
        elif command == "jobs":
            print(_core.JobStore(environment()).describe(), end="")
        elif command == "forget":
            commands.forget(words)
        elif command == "attach":
            from ..background.attaching import attach
            from ..front_end.view import View

            return attach(self._notebook, _core.JobStore(environment()).open(words[0]), View(self._shell))
        elif command == "logs":
            print(self._session.logs(words), end="")
        elif command == "config":
            print(f"Defaults: {self._session.configure(options.encode(), expand) or 'none'}")
        elif command == "check":
            self._check(options, expand)
        else:
            from ..export import export

            changed = {name for name, _ in os.environ.items() - self._first_environment.items()}
            export(self._notebook, self._last_cell, words, changed)
        return None

    def _check(self, line: str, expand: Expand) -> None:
        from .. import nodes, supervise
        from ..front_end.view import View
        from . import gpu_libraries

        options = self._session.check_options(line.encode(), expand, environment())
        variables = {os.fsencode(name): os.fsencode(path) for name, path in gpu_libraries.of_torch().items()}
        program = os.fsencode(os.path.join(PACKAGE_FOLDER, "xdistributed-check"))
        request = _core.Request(options, [program], _core.Environment({**variables, **os.environb}))
        nodes.add_installation(request, options)
        outcome = supervise.run(self._session, request, View(self._shell))
        if outcome["interrupted"]:
            raise KeyboardInterrupt
        if (error := outcome["error"]) is not None:
            raise RankError(**{**error, "headline": f"the check failed: {error['headline']}"})
        print("The check passed.")
