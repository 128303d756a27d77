"""Turns the differences in modules into edits. Each travels, unless it is shown to belong to this process."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from .. import _core
from ..common.import_entries import package_of
from ..common.kinds import is_lock
from ..transfer import made_up
from ..transfer.references import SCALARS
from .differences import Difference, DifferenceFinder, is_plain
from .edits import BOOKKEEPING, Edit, Mark, Step, follow, note_displaced, place_of, read
from .evidence import Evidence
from .imports import Imports
from .ledger import Holder
from .ownership import holds_an_address, is_a_descriptor_or_process, is_of_one_process, is_set_up_apart

if TYPE_CHECKING:
    from .travelling import StandsFor, TrialPickler

_MANY_EDITS = 50


@dataclass
class Verdict:
    """The outcome of one comparison of all modules: the edits to send, and what cannot be sent or read."""

    edits: list[Edit] = field(default_factory=list)
    lost: list[tuple[Edit, set[str]]] = field(default_factory=list)
    """What a call has made and a rank cannot have, each with the names of the functions that make it."""
    unreadable: list[Edit] = field(default_factory=list)
    """The places of changed objects that could not be read, each with the reason."""
    stands_for: StandsFor = field(default_factory=dict)
    digest: str | None = None
    packed: dict[str, object] = field(default_factory=dict)
    """By name, the libraries' bookkeeping as it was last sent, which holds until other code runs."""


def judge(holders: list[Holder], evidence: Evidence, watch: _core.ModuleWatch, imports: Imports) -> Verdict:
    finder, verdict = DifferenceFinder(evidence, imports), Verdict(list(evidence.calls.values()))
    by_module: dict[str, dict[object, Difference]] = {}
    for holder in holders:
        try:
            for difference in finder.differences_in(holder):
                by_module.setdefault(holder.root, {})[difference.holder.path, difference.step] = difference
        except Exception as error:
            # A library's object can raise anything as it is read. The other holders still have to be judged.
            why = f"reading it raised {type(error).__name__}: {error}"
            # What a compiled library has made for itself would stay behind anyway.
            if not imports.is_compiled_library(package_of(holder.root)):
                verdict.unreadable.append(Edit(holder.root, holder.path, why))
    changed = {(holder.root, (*holder.path, step)) for holder in holders if holder.is_early for step in holder.before}
    for module, differences in by_module.items():
        changed.update((module, (*difference.holder.path, difference.step)) for difference in differences.values())
    for module, differences in by_module.items():
        # A kernel in which nothing has changed is spared the import of the pickler.
        from .travelling import TrialPickler

        trial = TrialPickler(watch, changed)
        verdict.edits += _as_edits(module, _that_can_go(list(differences.values()), trial, verdict))
        verdict.stands_for |= trial.stands_for
    seen = {(edit.root, edit.path) for edit in verdict.edits}
    verdict.edits += (edit for edit in _of_assignments(evidence, imports) if (edit.root, edit.path) not in seen)
    return verdict


def _that_can_go(differences: list[Difference], trial: TrialPickler, verdict: Verdict) -> list[Difference]:
    """Leaves out what belongs to this process, and what one function has stored together with that."""
    going, beside = [], dict[tuple[int, object], bool]()
    tables: set[object] = {difference.holder.path[0].key for difference in differences if difference.holder.path}
    for difference in differences:
        if (own_place := trial.own_place_of(difference.now)) is not None:
            difference = replace(difference, now=own_place)
        # What the notebook has asked for stays an edit, and refuses the cells that would miss it.
        if not _belongs_here(difference, trial, tables) or difference.is_asked_for:
            going.append(difference)
        elif difference.step.kind == "entries":
            going += (entry for entry in _one_by_one(difference) if not _belongs_here(entry, trial, tables))
        elif (
            difference.is_spelt and type(difference.now) not in SCALARS and not difference.habits.is_filled_on_demand()
        ):
            verdict.lost.append((difference.as_edit(), set()))
        elif difference.step.kind in ("attribute", "slot"):
            stored, flags = difference.habits.stored_beside()
            beside |= {(id(difference.holder.owner), name): name in flags for name in stored}
            makers = difference.habits.writers_with_arguments()
            if difference.is_reached and makers and type(difference.now) not in SCALARS:
                verdict.lost.append((difference.as_edit(), makers))
    return [difference for difference in going if not _stays_beside(difference, beside)]


def _stays_beside(difference: Difference, beside: dict[tuple[int, object], bool]) -> bool:
    """Whether the difference stays behind, because one function stores it together with a value that stays.

    That holds for a flag or an object. A number or a text that the function was given still goes.
    """
    is_flag = beside.get((id(difference.holder.owner), difference.step.key)) if difference.step.kind != "item" else None
    if is_flag is None or difference.is_written or difference.holds_notebooks:
        return False
    return not is_plain(difference.now) or (is_flag and type(difference.now) in (bool, int))


def _one_by_one(entries: Difference) -> Iterator[Difference]:
    return (replace(entries, step=Step("item", key), now=value) for key, value in zip(*entries.now, strict=True))


def _belongs_here(difference: Difference, trial: TrialPickler, changed_tables: set[object]) -> bool:
    """Whether the new value has a meaning only in this process, or cannot be pickled."""
    key, now = difference.step.key, difference.now
    if difference.is_written:
        return is_lock(now) or not trial.succeeds((difference.holder.path, key, now))
    if is_a_descriptor_or_process(now) and difference.habits.is_given_to_the_system():
        return True
    if holds_an_address(key, *(now if difference.step.kind == "entries" else [now])):
        return True
    if (
        type(now) in (bool, int)
        and difference.step.kind != "item"
        and difference.habits.is_a_note_of_work_done(changed_tables)
    ):
        return True
    return not trial.succeeds((difference.holder.path, key, now))


def _as_edits(module: str, differences: list[Difference]) -> Iterator[Edit]:
    """Makes one edit of each of the notebook's changes, so that a group can follow each by itself.

    Very many changes share one edit, and so does all of a library's bookkeeping.
    """
    for difference in differences:
        note_displaced(Edit(module, (*difference.holder.path, difference.step), difference.now), difference.before)
    own = [difference for difference in differences if difference.is_own]
    if len(own) <= _MANY_EDITS:
        yield from (difference.as_edit() for difference in own)
    else:
        is_sure = any(difference.is_written for difference in own)
        holds_notebooks = any(difference.holds_notebooks for difference in own)
        yield Edit(module, (Step("several"),), _as_pairs(own), 0, is_sure, holds_notebooks)
    if rest := [difference for difference in differences if not difference.is_own]:
        yield Edit(module, BOOKKEEPING, _as_pairs(rest), is_sure=False)


def _as_pairs(differences: list[Difference]) -> tuple[tuple[object, object], ...]:
    return tuple(((*difference.holder.path, difference.step), difference.now) for difference in differences)


def _of_assignments(evidence: Evidence, imports: Imports) -> Iterator[Edit]:
    """Edits for the assignments that no comparison shows: to compiled code, or of the value that was there.

    A number or a text that was assigned goes even if it is the old one, since the ranks' may be another.
    """
    for (module, path), assignment in evidence.assignments.items():
        if is_of_one_process(place := place_of(module, path)) or is_set_up_apart(place):
            continue
        # What a property of pure Python has set shows as a difference.
        if path[-1].kind == "property" and not imports.is_compiled_library(package_of(module)):
            continue
        now = Mark.ABSENT
        # Reading runs a library's getter, which can raise anything. The assignment then gives no edit.
        with contextlib.suppress(Exception):
            now = read(follow(sys.modules[module], path[:-1]), path[-1])
        if now is not Mark.ABSENT and (path[-1].kind != "attribute" or assignment.is_certain and type(now) in SCALARS):
            yield Edit(module, path, now, assignment.serial, assignment.is_certain)


def of_made_up_modules(evidence: Evidence, imported: set[str]) -> Iterator[Edit]:
    """Edits for the modules that the notebook has put into `sys.modules` by hand, under a name that it spells out."""
    for name in sorted((evidence.texts & sys.modules.keys()) - imported - {"__main__"}):
        made_up.note(name)
        yield Edit("sys", (Step("attribute", "modules"), Step("item", name)), sys.modules[name])
