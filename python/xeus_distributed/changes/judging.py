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
from .differences import Difference, Sorter, is_plain
from .edits import BOOKKEEPING, Edit, Mark, Step, follow, note_displaced, place_of, read
from .evidence import Evidence
from .imports import Imports
from .ledger import Holder
from .ownership import holds_an_address, is_a_descriptor_or_process, is_of_one_process, is_set_up_apart

if TYPE_CHECKING:
    from .travelling import StandsFor, Trial

_MANY_EDITS = 50


@dataclass
class Verdict:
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
    sorter, verdict = Sorter(evidence, imports), Verdict(list(evidence.calls.values()))
    by_module: dict[str, dict[object, Difference]] = {}
    for holder in holders:
        try:
            for found in sorter.differences_in(holder):
                by_module.setdefault(holder.root, {})[found.holder.path, found.step] = found
        except Exception as error:
            why = f"reading it raised {type(error).__name__}: {error}"
            # What a compiled library has made for itself would stay behind anyway.
            if not imports.is_compiled_library(package_of(holder.root)):
                verdict.unreadable.append(Edit(holder.root, holder.path, why))
    changed = {(holder.root, (*holder.path, step)) for holder in holders if holder.is_early for step in holder.before}
    for module, differences in by_module.items():
        changed.update((module, (*found.holder.path, found.step)) for found in differences.values())
    for module, differences in by_module.items():
        # A kernel in which nothing has changed is spared the import of the pickler.
        from .travelling import Trial

        trial = Trial(watch, changed)
        verdict.edits += _as_edits(module, _that_can_go(list(differences.values()), trial, verdict))
        verdict.stands_for |= trial.stands_for
    seen = {(edit.root, edit.path) for edit in verdict.edits}
    verdict.edits += (edit for edit in _of_assignments(evidence, imports) if (edit.root, edit.path) not in seen)
    return verdict


def _that_can_go(differences: list[Difference], trial: Trial, verdict: Verdict) -> list[Difference]:
    """Leaves out what belongs to this process, and what one function has stored together with that."""
    going, beside = [], dict[tuple[int, object], bool]()
    tables: set[object] = {found.holder.path[0].key for found in differences if found.holder.path}
    for found in differences:
        if (own := trial.own_place_of(found.now)) is not None:
            found = replace(found, now=own)
        # What the notebook has asked for stays an edit, and refuses the cells that would miss it.
        if not _belongs_here(found, trial, tables) or found.is_asked_for:
            going.append(found)
        elif found.step.kind == "entries":
            going += (one for one in _one_by_one(found) if not _belongs_here(one, trial, tables))
        elif found.is_spelt and type(found.now) not in SCALARS and not found.habits.is_filled_on_demand():
            verdict.lost.append((found.as_edit(), set()))
        elif found.step.kind in ("attribute", "slot"):
            stored, flags = found.habits.stored_beside()
            beside |= {(id(found.holder.owner), name): name in flags for name in stored}
            makers = found.habits.writers_with_arguments()
            if found.is_reached and makers and type(found.now) not in SCALARS:
                verdict.lost.append((found.as_edit(), makers))
    return [found for found in going if not _stays_beside(found, beside)]


def _stays_beside(found: Difference, beside: dict[tuple[int, object], bool]) -> bool:
    """A flag or an object stays with what it was stored beside. A number or text that the function was given goes."""
    is_flag = beside.get((id(found.holder.owner), found.step.key)) if found.step.kind != "item" else None
    if is_flag is None or found.is_written or found.holds_notebooks:
        return False
    return not is_plain(found.now) or (is_flag and type(found.now) in (bool, int))


def _one_by_one(entries: Difference) -> Iterator[Difference]:
    return (replace(entries, step=Step("item", key), now=value) for key, value in zip(*entries.now, strict=True))


def _belongs_here(found: Difference, trial: Trial, changed_tables: set[object]) -> bool:
    key, now = found.step.key, found.now
    if found.is_written:
        return is_lock(now) or not trial.succeeds((found.holder.path, key, now))
    if is_a_descriptor_or_process(now) and found.habits.is_given_to_the_system():
        return True
    if holds_an_address(key, *(now if found.step.kind == "entries" else [now])):
        return True
    if type(now) in (bool, int) and found.step.kind != "item" and found.habits.is_a_note_of_work_done(changed_tables):
        return True
    return not trial.succeeds((found.holder.path, key, now))


def _as_edits(module: str, differences: list[Difference]) -> Iterator[Edit]:
    """Each change of the notebook's is an edit, which a group can follow by itself, unless there are very many."""
    for found in differences:
        note_displaced(Edit(module, (*found.holder.path, found.step), found.now), found.before)
    own = [found for found in differences if found.is_own]
    if len(own) <= _MANY_EDITS:
        yield from (found.as_edit() for found in own)
    else:
        is_sure, holds_notebooks = any(one.is_written for one in own), any(one.holds_notebooks for one in own)
        yield Edit(module, (Step("several"),), _as_pairs(own), 0, is_sure, holds_notebooks)
    if rest := [found for found in differences if not found.is_own]:
        yield Edit(module, BOOKKEEPING, _as_pairs(rest), is_sure=False)


def _as_pairs(differences: list[Difference]) -> tuple[tuple[object, object], ...]:
    return tuple(((*found.holder.path, found.step), found.now) for found in differences)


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
        # A getter of a stranger's can raise anything.
        with contextlib.suppress(Exception):
            now = read(follow(sys.modules[module], path[:-1]), path[-1])
        if now is not Mark.ABSENT and (path[-1].kind != "attribute" or assignment.is_certain and type(now) in SCALARS):
            yield Edit(module, path, now, assignment.serial, assignment.is_certain)


def of_made_up_modules(evidence: Evidence, imported: set[str]) -> Iterator[Edit]:
    """Edits for the modules that the notebook has put into `sys.modules` by hand, under a name that it spells out."""
    for name in sorted((evidence.texts & sys.modules.keys()) - imported - {"__main__"}):
        made_up.note(name)
        yield Edit("sys", (Step("attribute", "modules"), Step("item", name)), sys.modules[name])
