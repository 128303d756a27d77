"""A call of a `@distributed` function, or a block under `split()`, as the cell that it stands for."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ...common import notices, stores
from ...errors import RankError, is_pruning
from ..text import callers
from ..text.expansion import expander
from . import extension, script_shell
from .kernel_state import KernelState

_ABSENT = object()
_one_at_a_time = threading.RLock()


@functools.cache
def _state_of_script() -> KernelState:
    return KernelState(script_shell.of_script())


def _state() -> KernelState:
    if (shell := stores.running_shell()) is None:
        return _state_of_script()
    if "_xeus_distributed" not in vars(shell):
        extension.install(shell)
    return shell._xeus_distributed.state


def run(function: Callable[..., Any], arguments: Any, keywords: Any, options: Mapping[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    name = name if name.isidentifier() else "function"
    call, result, item = f"{name}_call", f"{name}_returned", f"{name}_item"
    line, variables = _line_for(options)
    if "each" in options:
        line += f" each={name}_items as={item}"
        variables[f"{name}_items"] = options["each"]
    else:
        line += " each=none"
    is_list = options.get("gather") or "each" in options
    line += f" gather={result}" if is_list else f" pull={result} gather=none"
    variables[call] = functools.partial(function, *arguments, **keywords)
    text = f"{result} = {call}({item if 'each' in options else ''})\ndel {call}\n"
    with _one_at_a_time, callers.having(variables):
        state, began_at = _state(), time.time()
        values = state.shell.user_ns
        previous = values.pop(result, _ABSENT)
        try:
            with state.plain_errors():
                error = state.run_cell(line, text, has_magic_line=False, call=name)
            if error is None:
                return values.pop(result, None)
            if result in values:
                previous = _ABSENT
                notices.say(f"the call raises, and what it would have returned is in the notebook's `{result}`")
        finally:
            if previous is not _ABSENT:
                values[result] = previous
        if isinstance(error, RankError) and "optuna" in sys.modules and is_pruning(str(error)):
            state.notebook.recovery.drop_saves_since(began_at)
            raise sys.modules["optuna"].TrialPruned from None
    raise error


@contextlib.contextmanager
def splitting(options: Mapping[str, Any]) -> Iterator[None]:
    """`xeus_distributed.split`, as the cell that its block stands for."""
    state = _state()
    line, variables = _line_for({"split": "on", **options})
    with state.plain_errors(), callers.having(variables), expander(state.shell) as expand:
        parsed = state.session.parse(line.encode(), expand)
        body = state.notebook.bodies.read("# with xeus_distributed.split():\n...\n", has_magic_line=False)
    with state.splitting(line, parsed, body) if parsed.split else contextlib.nullcontext():
        yield


def _line_for(options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The option line, and the variables that its `{fields}` name.

    Each value goes in through a field, so that it cannot become another option, and a secret is never shown.
    """
    words, variables = [], {}
    for option, value in options.items():
        if option == "env":
            for number, (name, text) in enumerate((value or {}).items()):
                words.append(f"env={name}={{_env_{number}}}")
                variables[f"_env_{number}"] = text
        elif option not in ("gather", "each"):
            words.append(f"{option}={{_{option}}}")
            variables[f"_{option}"] = value
    return " ".join(words), variables
