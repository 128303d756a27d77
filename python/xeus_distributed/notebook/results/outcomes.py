"""From how a cell ended to what the notebook gets: its results bound, or its saves kept and its error."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ...common import notices
from ...errors import RankError, error_of
from ...transfer.holders import holding_it_or_its_parameters
from .recovery import Recovery
from .unbound import Unbound

Bind = Callable[[Unbound], dict[int, RankError]]
"""Binds the results, and returns the errors that stand in for a sweep's trials."""


def take(unbound: Unbound, recovery: Recovery, bind: Bind, advice: str = "") -> BaseException | None:
    """Binds the results or keeps the saves. The error is returned, so that its traceback keeps no frame with data."""
    outcome = unbound.outcome
    try:
        error = _bind(unbound, bind)
    except BaseException:
        # The results stay recoverable after any error, such as a Stop while they are being rebuilt.
        for line in recovery.settle(unbound):
            notices.say(line)
        raise
    lines = recovery.settle(unbound)
    if unbound.options.profile and outcome.tasks:
        from . import profiles

        profiles.write(unbound.options, unbound.profiles())
    if error is None:
        for line in lines:
            notices.say(line)
        return None
    error.advice = advice + "".join(f"{line}\n" for line in lines)
    error.details += error.advice
    return _interrupt(error) if outcome.was_interrupted else error


def _interrupt(error: RankError) -> KeyboardInterrupt:
    interrupt = KeyboardInterrupt(str(error))
    vars(interrupt)["_render_traceback_"] = functools.partial(error._render_traceback_, "KeyboardInterrupt")
    return interrupt


def _bind(unbound: Unbound, bind: Bind) -> RankError | None:
    options, tasks, failure = unbound.options, unbound.outcome.tasks, unbound.outcome.error
    error = None if failure is None else error_of(failure)
    if not (options.pull or options.gather or options.each):
        return error
    # Ranks that catch a Stop and go on to the end of the cell have succeeded.
    have_finished = all(task.state in ("done", "skipped") for task in tasks)
    if error is not None and not (tasks and (options.each or have_finished)):
        return error
    try:
        of_trials = bind(unbound)
    except RankError as refusal:
        return RankError(str(refusal), rank=refusal.rank)
    if error is not None and not options.each:
        error.details += "The ranks finished the cell all the same, and their results are bound.\n"
    # The trial's own error stays in the gathered lists as it is.
    return error or next(map(copy.copy, of_trials.values()), None)


def note_holders(replaced: Iterable[str], before: Mapping[str, Any], bound: Mapping[str, Any]) -> None:
    """Names the variables that still hold a `replaced` value. `before` has the notebook's values before the cell."""
    for name in replaced:
        if name not in before:
            continue
        others = {other: before[other] for other in before if other not in bound and other[0] != "_"}
        if holders := holding_it_or_its_parameters(before[name], others):
            verb, them = ("holds", "it") if len(holders) == 1 else ("hold", "them")
            notices.say(
                f"{notices.quoted(holders)} still {verb} the `{name}` from before this cell; create {them} again"
            )
