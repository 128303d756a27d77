"""The lines that say what a cell has left to recover."""

from __future__ import annotations

import json
from collections.abc import Container

from ... import _core
from ...common import notices
from .contents import Contents, Offer
from .unbound import Unbound

_COMMAND = "%distributed recover"
_NAMED = 12


def on_replaced(contents: Contents, pushed: list[str]) -> list[str]:
    entries = [entry for entry in contents.entries if entry.kind == _core.Kind.REPLACED]
    unasked = [name for name in _names_in(entries) if name not in pushed]
    saved = f"the ranks had changed {notices.quoted(unasked)}, and their copy is saved: {_COMMAND} {' '.join(unasked)}"
    return [*([saved] if unasked else []), *_remarks_of(entries, _names_in(entries))]


def on_the_rest(unbound: Unbound, contents: Contents) -> list[str]:
    outcome, run = unbound.outcome, unbound.run
    offer = contents.offer()
    entries = [entry for entry in contents.entries if entry.kind != _core.Kind.REPLACED and not entry.is_outdated]
    if offer is not None and (offer.lead.entry.kind == _core.Kind.REPLACED or _is_superseded(offer, unbound)):
        offer = None
    last_attempt = max((entry.attempt for entry in entries), default=0)
    latest = [entry for entry in entries if entry.attempt == last_attempt and not entry.round]
    lines = _remarks_of([offer.lead.entry, *latest] if offer else latest, offer.names if offer else [])
    if outcome.error is not None and contents.has_batches() and "resume=True" not in outcome.error.headline:
        words = f'resume=True, or with resume="{run.notes["id"]}" if you change the function'
        lines.append(f"The batches that map finished are kept. To take them over, call it with {words}.")
    if offer is not None:
        return [*lines, *_on_offer(offer, unbound, contents)]
    if outcome.was_cut_off and outcome.had_work_to_lose and run.unfetched_nodes():
        return [*lines, f"Ranks that still live save on their own machines. To fetch that, run: {_COMMAND}"]
    if outcome.error is None or not outcome.had_work_to_lose or run.bound or contents.has_batches():
        return [*lines, *on_unsaved(unbound)]
    if any(entry.is_sharded for entry in entries):
        return [*lines, "Nothing can be recovered, since no step has every rank's shard."]
    return [*lines, "Nothing was saved."]


def on_unsaved(unbound: Unbound) -> list[str]:
    notes = (json.loads(task.notes or b"{}") for task in unbound.outcome.tasks)
    names = list(dict.fromkeys(name for of_rank in notes for name in of_rank.get("unsaved", ())))
    line = (
        f"the cell trained {listed(names)} and did not pull it. It trained under 10 s, so nothing was saved to recover"
    )
    return [line] if names else []


def on_split_cell(contents: Contents, notebook_names: Container[str]) -> str:
    """The notebook's own variables are still there after an error, and those of its functions are only in the save."""
    if (offer := contents.offer()) is None:
        return ""
    trained, step = list(filter(contents.is_trained, offer.names)), offer.lead.entry.step
    if not trained or any(name in notebook_names for name in trained):
        return ""
    return f"The cell saved its functions' {listed(trained)} at step {step}. To get that back, run: {_COMMAND}"


def listed(names: list[str]) -> str:
    return notices.quoted(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")


def _is_superseded(offer: Offer, unbound: Unbound) -> bool:
    """What an attempt before a restart saved is not worth a line once the cell has succeeded."""
    return unbound.outcome.error is None and offer.lead.entry.attempt < unbound.run.last_attempt


def _on_offer(offer: Offer, unbound: Unbound, contents: Contents) -> list[str]:
    run, entry = unbound.run, offer.lead.entry
    step = f" at step {entry.step}" if entry.step and not run.notes["trials"] else ""
    names = [name for name in offer.names if contents.ways(name)[0].entry.kind != _core.Kind.REPLACED]
    others = "" if run.notes["trials"] else _on_other_parts(offer.lead.other_parts)
    if unbound.outcome.error is None and run.bound and entry.kind != _core.Kind.RESULTS:
        return _on_what_the_pull_lacks(names, step, unbound, contents)
    if unbound.outcome.error is None and entry.kind in (_core.Kind.UNPULLED, _core.Kind.RELEASED):
        return [f"nothing pulled what the cell trained, so the ranks saved {listed(names)}{step}: {_COMMAND}{others}"]
    if entry.round:
        return [f"The last autosave has {listed(names)}{step}. To bind that, run: {_COMMAND}{others}"]
    if run.notes["trials"]:
        who = "The unfinished trials"
    else:
        who = "The ranks" if run.bound else "Nothing was bound, but the ranks"
    return [f"{who} saved {listed(names)}{step}. To bind what they saved, run: {_COMMAND}{others}"]


def _on_other_parts(ranks: list[int]) -> str:
    return f"  # rank {ranks[0]} trained other weights, which rank={ranks[0]} binds" if ranks else ""


def _on_what_the_pull_lacks(names: list[str], step: str, unbound: Unbound, contents: Contents) -> list[str]:
    run, lines = unbound.run, []
    for name in names:
        if name not in run.bound or run.is_list(name):
            continue
        for way in contents.ways(name, with_everything=True):
            if run.has_bound(way.entry) and way.other_parts:
                rank = way.other_parts[0]
                lines.append(
                    f"the pulled `{name}` is rank {way.entry.task}'s, and lacks what rank {rank} trained. "
                    f"That is saved: {_COMMAND} {name} rank={rank}"
                )
    if unpulled := [name for name in names if name not in run.bound and contents.is_trained(name)]:
        command = _COMMAND if len(unpulled) > _NAMED else f"{_COMMAND} {' '.join(unpulled)}"
        saved = f"nothing pulled what the cell trained, so the ranks saved {listed(unpulled)}{step}: {command}"
        if not lines:
            lines.append(saved)
    return lines[:1]


def _names_in(entries: list[_core.Entry]) -> list[str]:
    return list(dict.fromkeys(name for entry in entries for name in entry.names))


def _remarks_of(entries: list[_core.Entry], saved: list[str]) -> list[str]:
    """The entries' remarks, except that a name was not saved where another rank has `saved` it."""
    moot = tuple(f"`{name}` was not saved" for name in saved)
    remarks = dict.fromkeys(remark for entry in entries for remark in entry.remarks)
    return [remark for remark in remarks if not remark.startswith(moot)]
