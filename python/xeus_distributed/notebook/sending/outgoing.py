"""Chooses the notebook's names that a cell needs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError

from ... import _core
from ...common.cell_format import ITEMS, PREDEFINED
from ...transfer import addresses, scan
from ...transfer.names import Usage
from ...transfer.pickler import Findings
from ...transfer.scan import Scan, Want
from ..text import callers
from ..text.body import Body
from ..user_names import UserNames
from . import implied_names
from .module_changes import ModuleChanges
from .setups import Setup


@dataclass
class Selection:
    """What `select` has chosen for one cell: the names to send, a sweep's items and the set-ups."""

    values: Mapping[str, Any]
    """Every name that the notebook can offer."""
    scans: dict[str, Scan]
    """The scans of the names that the cell needs."""
    items: list[Any]
    """A sweep's items."""
    setups: Sequence[Setup]
    """The set-ups that the ranks have yet to run."""
    read_by_setups: set[str]
    """The names that arrive before the set-ups run."""

    @property
    def findings(self) -> list[Findings]:
        return [found.findings for found in self.scans.values()]


@dataclass(frozen=True)
class Context:
    """What the ranks have or get besides the cell."""

    setups: Sequence[Setup] = ()
    setups_done: Set[int] = frozenset()
    left_out: Container[str] = frozenset()
    """Names that are not sent unless they are pushed, since the ranks' own values count."""
    latent: Set[str] = frozenset()
    """Names that code outside the cell may read."""
    changes: ModuleChanges | None = None


def wants_of(usage: Usage, values: Mapping[str, Any]) -> Iterator[Want]:
    yield from (Want(name, name in usage.required, assigned) for name, assigned in usage.reads.items())
    yield from (Want(name, False) for name in usage.annotations if scan.is_annotation(values.get(name)))


def select(
    shell: Any, body: Body, options: _core.Options, context: Context, taken: list[Any] | None = None
) -> Selection:
    """Finds the names that the cell needs, and those that their code needs in turn. `taken` gets a sweep's items."""
    values = UserNames(shell)
    own_of_caller = callers.variables_for(body.usage, options.push)
    for name, value in own_of_caller.items():
        values.add(name, value)
    for name in options.push:
        if name not in values:
            raise UsageError(f"push={name}: the notebook has no such name{_suggestion(name, values)}")
    made = {name: value for setup in context.setups for name, value in setup.still_made(shell.user_ns).items()}
    # A copy of a set-up's function would not be the function that the set-up gave to a library.
    left_to_setups = {name for name, value in made.items() if callable(value) and not isinstance(value, type)}
    left_to_setups.add(options.item_name)
    offered = values.without(lambda name: name in left_to_setups or (name not in pushed and name in context.left_out))
    measure, pushed = scan.ScanCache(compare=bool(options.group)), set(options.push)

    def close_over(wants: list[Want]) -> dict[str, Scan]:
        wants = [want._replace(required=False) if want.name in made else want for want in wants]
        return scan.scan_with_needs(offered, wants, reassigned=body.usage.stored | made.keys(), measure=measure)

    setups = [setup for setup in context.setups if setup.serial not in context.setups_done]
    of_setups = list(_wants_of_setups(setups, values))
    wants = [*(Want(name, True) for name in options.push), *wants_of(body.usage, values), *of_setups]
    wants += (Want(name, False) for name in context.latent)
    # A library calls a set-up's functions, and the cell need not name them.
    wants += (Want(name, False) for setup in context.setups for name in setup.body.usage.of_functions)
    if options.each:
        namespace = {**shell.user_ns, **local} if (local := callers.variables()) else shell.user_ns
        values.add(ITEMS, _items_of_sweep(options.each, values, namespace, [] if taken is None else taken))
        wants.append(Want(ITEMS, True))
    try:
        scans = close_over(wants)
        for name in scans:
            if (of_objects := addresses.find_in(values[name])) is not None:
                values.add(name, of_objects)
                scans = close_over(wants)
        if implied := set(implied_names.of_cell(body.usage, options, offered, scans, measure)) - scans.keys():
            scans = close_over(wants := [*wants, *(Want(name, False) for name in implied)])
        if context.changes is not None:
            scans = context.changes.add_to(values, wants, scans, close_over)
        read_by_setups = set(close_over(of_setups)) if of_setups else set()
    except scan.TransferError as error:
        message = str(error).replace(ITEMS, options.each)
        raise UsageError(f"cannot send {message}. Create it inside the cell instead.") from None
    callers.refuse_clashes(shell, own_of_caller, scans)
    return Selection(values, scans, values.get(ITEMS, []), setups, read_by_setups)


def _wants_of_setups(setups: list[Setup], values: Mapping[str, Any]) -> Iterator[Want]:
    made: set[str] = set()
    for setup in setups:
        yield from (want for want in wants_of(setup.body.usage, values) if want.name not in made)
        made |= setup.made.keys()


@contextlib.contextmanager
def items_kept_if_refused(shell: Any, options: _core.Options) -> Iterator[list[Any]]:
    """Gives the list for a sweep's items. If the sweep never starts, items taken from an iterator are put back."""
    taken: list[Any] = []
    try:
        yield taken
    except (UsageError, _core.Refusal):
        if taken and isinstance(rest := shell.user_ns.get(options.each), Iterator):
            shell.user_ns[options.each] = itertools.chain(taken, rest)
        raise


def shadowing_notice(sent: dict[str, Scan]) -> str | None:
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


def _items_of_sweep(name: str, values: Mapping[str, Any], namespace: dict[str, Any], items: list[Any]) -> list[Any]:
    """Fills `items` from `each=`, and returns that list. `name` may also be an expression."""
    if name.isidentifier() and name not in namespace:
        raise UsageError(f"each={name}: the notebook has no such name{_suggestion(name, values)}")
    try:
        source = eval(name, namespace)
    except Exception as error:
        raise UsageError(f"each={name}: {type(error).__name__}: {error}") from None
    try:
        iterator = iter(source)
    except TypeError:
        raise UsageError(f"each={name}: it is of type {type(source).__name__}, which cannot be iterated") from None
    try:
        items.extend(itertools.islice(iterator, _core.SWEEP_LIMIT + 1))
    except Exception as error:
        raise UsageError(f"each={name}: item {len(items)} raised {type(error).__name__}: {error}") from None
    if not items and iterator is source:
        raise UsageError(f"each={name}: it yields nothing; an iterator is used up by its first sweep, so make a list")
    if len(items) > _core.SWEEP_LIMIT:
        raise UsageError(
            f"each={name}: it has more than {_core.SWEEP_LIMIT:,} items, the limit for a sweep; "
            "if it is endless, use itertools.islice"
        )
    return items
