"""From how a cell ended to what the notebook gets: its results bound, or its saves kept and its error."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ... import _core
from ...common import notices
from ...errors import RankError, render
from ...transfer.holders import holding_it_or_its_parameters
from .recovery import Recovery

Bind = Callable[[list[dict[str, Any]]], dict[str, Any]]


def take(
    outcome: dict[str, Any], options: _core.Options, label: str, recovery: Recovery, bind: Bind
) -> BaseException | None:
    """Returns the cell's error, so that no frame that holds its data is kept with the traceback."""
    if any(one["saves"] for one in outcome["tasks"]):
        recovery.keep_replaced(outcome["tasks"], label, options.push)
    if options.profile and outcome["tasks"]:
        from . import profiles

        profiles.write(options, outcome["tasks"])
    has_results = options.pull or options.gather or options.each
    error = _bind_or_keep(outcome, options, label, recovery, bind) if has_results else outcome["error"]
    if error is None:
        return None
    return _interrupt(error["headline"], error["details"]) if outcome["interrupted"] else RankError(**error)


def _interrupt(headline: str, details: str) -> KeyboardInterrupt:
    interrupt = KeyboardInterrupt(headline)
    vars(interrupt)["_render_traceback_"] = lambda: render("KeyboardInterrupt", headline, details)
    return interrupt


def _bind_or_keep(outcome: dict[str, Any], options: _core.Options, label: str, recovery: Recovery, bind: Bind) -> Any:
    """Returns the fields of the cell's error, if it has one."""
    tasks, error = outcome["tasks"], outcome["error"]
    # Ranks that catch a Stop and go on to the end of the cell have succeeded.
    have_finished = all(one["state"] in ("done", "skipped") for one in tasks) and any(one["results"] for one in tasks)
    bound: dict[str, Any] = {}
    if error is None or (tasks and (options.each or have_finished)):
        try:
            bound = bind(tasks)
        except RankError as failure:
            error = {"headline": str(failure), "rank": failure.rank, "details": ""}
        else:
            if error is not None and not options.each:
                error["details"] += "The ranks finished the cell all the same, and their results are bound.\n"
                return error
            error = error or next(({"details": "", **one["error"]} for one in tasks if one["error"]), None)
    if error is not None:
        gathered = {name: list(bound.get(name, [None] * len(tasks))) for name in options.gather}
        of_earlier = recovery.keep_failed(outcome["earlier_tasks"], gathered, False, f"{label} before a restart")
        error["details"] += recovery.keep_failed(tasks, gathered, bool(options.each), label) or of_earlier
    return error


def note_holders(replaced: Iterable[str], before: Mapping[str, Any], bound: Mapping[str, Any]) -> None:
    """`before` has the notebook's names, and for those that were `replaced` their old values."""
    for name in (name for name in replaced if name in before):
        others = {one: before[one] for one in before if one not in bound and one[0] != "_"}
        if holders := holding_it_or_its_parameters(before[name], others):
            verb, them = ("holds", "it") if len(holders) == 1 else ("hold", "them")
            notices.say(
                f"{notices.quoted(holders)} still {verb} the `{name}` from before this cell; create {them} again"
            )
