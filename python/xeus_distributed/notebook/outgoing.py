"""Chooses the notebook's names that a cell needs, and packs them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import reprlib
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError

from .. import _core
from ..rank.namespace import ITEMS, PREDEFINED
from ..transfer import survey
from ..transfer.survey import Survey, Want
from .body import Body
from .user_names import UserNames


@dataclass
class Selection:
    values: Mapping[str, Any]
    """Every name that the notebook can offer."""
    surveys: dict[str, Survey]
    """Those that the cell needs."""
    item_labels: list[str]


def wants_of(body: Body, options: _core.Options, values: Mapping[str, Any]) -> Iterator[Want]:
    usage = body.usage
    for name in options.push:
        if name not in values:
            raise UsageError(f"push={name}: the notebook has no such name{_suggestion(name, values)}")
        yield Want(name, True)
    yield from (Want(name, name in usage.required, assigned) for name, assigned in usage.reads.items())
    yield from (Want(name, False) for name in usage.annotations if survey.is_annotation(values.get(name)))


def select(
    shell: Any,
    body: Body,
    options: _core.Options,
    owned_by_ranks: Set[str] = frozenset(),
    latent: Set[str] = frozenset(),
    taken: list[Any] | None = None,
) -> Selection:
    values = UserNames(shell)
    wants = [*wants_of(body, options, values), *(Want(name, False) for name in latent)]
    offered = values.without({*owned_by_ranks - set(options.push), options.item_name})

    def survey_all() -> dict[str, Survey]:
        try:
            measure = functools.partial(survey.survey, compare=bool(options.group))
            return survey.survey_closure(offered, wants, reassigned=body.usage.stored, measure=measure)
        except survey.TransferError as error:
            message = str(error).replace(ITEMS, options.each)
            raise UsageError(f"cannot send {message}. Create it inside the cell instead.") from None

    if not options.each:
        return Selection(values, survey_all(), [])
    values.add(ITEMS, _items(options.each, values, [] if taken is None else taken))
    wants.append(Want(ITEMS, True))
    return Selection(values, survey_all(), [_label(options.item_name, item) for item in values[ITEMS]])


@contextlib.contextmanager
def items_kept_if_refused(shell: Any, options: _core.Options) -> Iterator[list[Any]]:
    """Gives the list for a sweep's items. If it never starts, those that were taken from an iterator are put back."""
    taken: list[Any] = []
    try:
        yield taken
    except (UsageError, _core.Refusal):
        if taken and isinstance(rest := shell.user_ns.get(options.each), Iterator):
            shell.user_ns[options.each] = itertools.chain(taken, rest)
        raise


def shadowing_notice(sent: dict[str, Survey]) -> str | None:
    names = [f"`{name}`" for name in PREDEFINED if name in sent]
    if not names:
        return None
    return (
        f"the notebook's own {' and '.join(names)} is used in the ranks, not the predefined one; "
        "os.environ has RANK, LOCAL_RANK and WORLD_SIZE"
    )


def _suggestion(name: str, values: Mapping[str, Any]) -> str:
    candidates = [other for other in values if not other.startswith("_")]
    return f"; did you mean {_core.nearest(name, candidates)}?" if candidates else ""


def _items(name: str, values: Mapping[str, Any], items: list[Any]) -> list[Any]:
    if name not in values:
        raise UsageError(f"each={name}: the notebook has no such name{_suggestion(name, values)}")
    try:
        iterator = iter(values[name])
    except TypeError:
        raise UsageError(
            f"each={name}: it is of type {type(values[name]).__name__}, which cannot be iterated"
        ) from None
    try:
        items.extend(itertools.islice(iterator, _core.SWEEP_LIMIT + 1))
    except Exception as error:
        raise UsageError(f"each={name}: item {len(items)} raised {type(error).__name__}: {error}") from None
    if not items and iterator is values[name]:
        raise UsageError(f"each={name}: it yields nothing; an iterator is used up by its first sweep, so make a list")
    if len(items) > _core.SWEEP_LIMIT:
        raise UsageError(
            f"each={name}: it has more than {_core.SWEEP_LIMIT:,} items, the limit for a sweep; "
            "if it is endless, use itertools.islice"
        )
    return items


def _label(name: str, item: Any) -> str:
    short = reprlib.Repr()
    short.maxdict = short.maxother = short.maxstring = 60
    return f"{name}={' '.join(short.repr(item).split())}"[:120].encode(errors="replace").decode()
