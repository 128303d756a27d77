"""The lines that say what a cell has left to recover."""

from __future__ import annotations

from pathlib import Path

from ...common import notices
from .saved_copies import Copy
from .unbound import Unbound

_COMMAND = "%distributed recover"


def on_replaced(copies: list[Copy], pushed: list[str]) -> list[str]:
    unasked = [name for name in _names_in(copies) if name not in pushed]
    saved = f"the ranks had changed {notices.quoted(unasked)}, and their copy is saved: {_COMMAND} {' '.join(unasked)}"
    return [*([saved] if unasked else []), *_problems_of(copies)]


def on_the_rest(unbound: Unbound, handed_over: list[Copy]) -> list[str]:
    """`handed_over` are the copies that the ranks told of. Others may be on the disk alone."""
    outcome, run = unbound.outcome, unbound.run
    has_failed = outcome.error is not None or (bool(handed_over) and not run.bound and _has_results(unbound))
    copies = handed_over or [one for one in run.copies() if one.reason != "replaced" and has_failed]
    last = max((one.attempt for one in copies), default=0)
    copies = sorted((one for one in copies if one.attempt == last), key=lambda one: (bool(one.round), -one.round))
    lines = _problems_of(copies)
    if has_failed and run.job is not None and any(Path(run.job.folder, "maps").glob("*/*.batches")):
        if outcome.error is None or "resume=True" not in outcome.error.headline:
            lines.append("The batches that map finished are kept. To take them over, call it with resume=True.")
        has_failed = False
    if not (names := _names_in(copies)):
        if outcome.was_cut_off and outcome.had_work_to_lose and run.unfetched_nodes():
            return [*lines, f"Ranks that still live save on their own machines. To fetch that, run: {_COMMAND}"]
        return [*lines, "Nothing was saved."] if has_failed and outcome.had_work_to_lose and not run.bound else lines
    described = ", ".join(_describe(name, copies) for name in names)
    step = f" at step {copies[0].step}" if copies[0].step and not run.notes["trials"] else ""
    if outcome.error is None and all(one.reason == "finished" for one in copies):
        return [*lines, f"nothing pulled what the cell trained, so the ranks saved {described}{step}: {_COMMAND}"]
    if copies[0].round:
        return [*lines, f"The last autosave has {described}{step}. To bind that, run: {_COMMAND}"]
    who = (
        "The unfinished trials"
        if run.notes["trials"]
        else "The ranks"
        if run.bound
        else "Nothing was bound, but the ranks"
    )
    return [*lines, f"{who} saved {described}{step}. To bind what they saved, run: {_COMMAND}"]


def _has_results(unbound: Unbound) -> bool:
    return bool(unbound.options.pull or unbound.options.gather)


def _names_in(copies: list[Copy]) -> list[str]:
    return list(dict.fromkeys(name for copy in copies for name in copy.names))


def _describe(name: str, copies: list[Copy]) -> str:
    header = next(one.header for one in copies if name in one.names)
    path = header.get("paths", {}).get(name, name)
    shown = path if path.endswith(f".{name}") and path.count(".") == 1 else name
    return f"`{shown}` (its state dict)" if name in header.get("state_dicts", ()) else f"`{shown}`"


def _problems_of(copies: list[Copy]) -> list[str]:
    saved = _names_in(copies)
    problems = {name: why for copy in copies for name, why in copy.header.get("problems", {}).items()}
    return [f"`{name}` was not saved ({why})" for name, why in problems.items() if name not in saved]
