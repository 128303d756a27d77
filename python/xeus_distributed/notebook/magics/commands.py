"""The commands of `%distributed`. Most import what they need late, to keep the kernel's start short."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NamedTuple

from IPython.core.error import UsageError

from ... import _core
from ...common.cell_format import POST_MORTEM
from ...common.installed import PACKAGE_FOLDER
from ...errors import error_of
from ...terminal import stopping_jobs
from ...terminal.job_commands import forget
from ..environment import configured_store, environment
from ..runs.own_text import OwnText
from ..text.expansion import Expand, unfilled
from .kernel_state import KernelState


class Call(NamedTuple):
    """One use of a command: the kernel's state, and what was typed after the command's name."""

    state: KernelState
    words: list[str]
    options: str
    """The option line of `config` and `check`. For other commands, the `group=` or `background=` before a name."""
    expand: Expand


class Command(NamedTuple):
    act: Callable[[Call], BaseException | None]
    """Runs the command. A cell's error is returned, so that no frame that holds its data is in the traceback."""
    arguments: str
    meaning: str


def run(state: KernelState, line: str, expand: Expand) -> BaseException | None:
    name, options, words = _core.parse_command(line.encode(), expand)
    return COMMANDS[name].act(Call(state, words, options, expand))


def describe() -> str:
    return "\n".join(
        f"%distributed {f'{name} {command.arguments}':17} {command.meaning}" for name, command in COMMANDS.items()
    )


def _status(call: Call) -> None:
    notebook = call.state.notebook
    print(call.state.session.status(environment()) + notebook.setups.describe() + notebook.recovery.describe(), end="")


def _stop(call: Call) -> None:
    print(_stop_by_name(call.state.session, "".join(call.words), call.options))
    if not call.words:
        call.state.forecast.pause()
    call.state.forget_ended_groups()


def _stop_by_name(session: _core.Session, name: str, prefix: str) -> str:
    """A name means a group if there is one, unless it comes as `background=NAME`. No name never stops a job."""
    if not name or prefix == "group=" or (not prefix and session.has_group(name)):
        return session.stop(name)
    store = configured_store(session)
    if not prefix and store.find(name) is None:
        try:
            return session.stop(name)
        except _core.Refusal as error:
            jobs = store.job_names()
            listed = f"; the background jobs are {', '.join(jobs)}" if jobs else ""
            raise UsageError(_core.printable(f"{error}{listed}")) from None
    return stopping_jobs.stop(store.open(name))


def _jobs(call: Call) -> None:
    print(configured_store(call.state.session).describe(), end="")


def _attach(call: Call) -> BaseException | None:
    from ..background.attaching import attach
    from ..front_end.view import View

    return attach(call.state.notebook, configured_store(call.state.session).open(call.words[0]), View(call.state.shell))


def _forget(call: Call) -> None:
    store = configured_store(call.state.session)
    if call.words == ["--done"]:
        from ..runs.forgetting import forget_done

        print(forget_done(store, call.state.notebook.recovery.held_runs()))
        return
    for name in (name for word in call.words for name in word.split(",") if name):
        print(forget(store, name))


def _logs(call: Call) -> None:
    print(call.state.session.logs(call.words), end="")


def _config(call: Call) -> None:
    own_text = OwnText(call.state.cells.typed)
    print(f"Defaults: {call.state.session.configure(call.options.encode(), call.expand, own_text.has_words) or 'none'}")


def _check(call: Call) -> None:
    from .. import nodes, supervise
    from ..front_end.view import View
    from . import gpu_libraries

    session, view = call.state.session, View(call.state.shell)
    options = session.check_options(call.options.encode(), call.expand, environment())
    variables = {os.fsencode(name): os.fsencode(path) for name, path in gpu_libraries.of_torch().items()}
    program = os.fsencode(os.path.join(PACKAGE_FOLDER, "xdistributed-check"))
    request = _core.Request(options, [program], _core.Environment({**variables, **os.environb}))
    nodes.add_installation(request, options)
    outcome = supervise.show(
        session, lambda: session.start(request, "", view.has_front_end), view, lambda ended, _: ended
    )
    if outcome.was_interrupted:
        raise KeyboardInterrupt
    if outcome.error is not None:
        raise error_of(outcome.error, "the check failed: ")
    print("The check passed.")


def _export(call: Call) -> None:
    from ..export import export

    changed = {name for name, _ in os.environ.items() - call.state.first_environment.items()}
    export(call.state.notebook, call.state.last_cell, call.words, changed)


def _debug(call: Call) -> BaseException | None:
    state = call.state
    options = state.session.parse(state.post_mortem.option_line(call.words).encode(), unfilled)
    return state.new_cell(options, state.notebook.bodies.read(POST_MORTEM)).run()


def _auto(call: Call) -> None:
    print(call.state.automatic.run_command(call.words))


def _recover(call: Call) -> None:
    from ..runs.fetching import fetch

    notebook = call.state.notebook
    notebook.recovery.run_command(call.words, lambda run, node: fetch(notebook, run, node))


def _runs(call: Call) -> None:
    from ..runs import listing

    if call.words and not (call.words[0].isdecimal() and len(call.words[0]) < 10):
        raise UsageError("%distributed runs takes the number of runs to list, as in %distributed runs 50")
    held = call.state.notebook.recovery.held_runs()
    plain, html = listing.describe(configured_store(call.state.session), held, *map(int, call.words))
    call.state.shell.display_pub.publish({"text/plain": plain, "text/html": html}, {})


def _show(call: Call) -> None:
    from ..runs import showing

    store = configured_store(call.state.session)
    names = (name for word in call.words for name in word.removeprefix("run=").split(",") if name)
    jobs = (showing.latest_in(store) if name == "last" and not store.find(name) else store.open(name) for name in names)
    held = call.state.notebook.recovery.held_runs()
    plain, html = showing.describe(list({job.name: job for job in jobs}.values()), held)
    call.state.shell.display_pub.publish({"text/plain": plain, "text/html": html}, {})


COMMANDS = {
    "status": Command(_status, "", "groups and templates, with their pids, devices and memory"),
    "stop": Command(_stop, "[NAME]", "end one group or background job, or else every group and template"),
    "jobs": Command(_jobs, "", "your background jobs, running and finished"),
    "attach": Command(
        _attach, "NAME", "show a job's output from its start, follow it to its end, and bind its results"
    ),
    "forget": Command(_forget, "NAME", "delete a finished job or run; --done deletes all with nothing to recover"),
    "logs": Command(_logs, "[RANK]", "the last cell's logs"),
    "config": Command(_config, "[OPTIONS]", "set defaults for later cells; `config reset` clears them"),
    "check": Command(_check, "[OPTIONS]", "test the GPUs and NCCL"),
    "export": Command(_export, "FILE [-f]", "write the last distributed cell as a script for torchrun"),
    "debug": Command(_debug, "[RANK]", "open pdb where a group's last cell failed; %debug does the same"),
    "auto": Command(_auto, "on|off", "run every cell on the ranks, with the defaults"),
    "recover": Command(
        _recover, "[NAMES]", "bind what ranks saved, in this kernel or an earlier one; run=RUN picks the run"
    ),
    "runs": Command(_runs, "[N]", "the latest runs, and what can be recovered from each"),
    "show": Command(_show, "RUN...", "a run's cell, settings and curves; several are compared; `last` is the latest"),
}
