"""Chooses the notebook's names that a cell needs."""

from __future__ import annotations

import contextlib
import gc
import itertools
import reprlib
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError

from .. import _core
from ..cell_format import ITEMS, PREDEFINED
from ..transfer import scan
from ..transfer.names import Usage
from ..transfer.pickler import Findings
from ..transfer.scan import Scan, Want
from .body import Body
from .setups import Setup
from .user_names import UserNames


@dataclass
class Selection:
    values: Mapping[str, Any]
    """Every name that the notebook can offer."""
    scans: dict[str, Scan]
    """Those that the cell needs."""
    item_labels: list[str]
    setups: Sequence[Setup]
    """Those that the ranks have yet to run."""
    read_by_setups: set[str]
    """These arrive before the set-ups run."""

    @property
    def findings(self) -> list[Findings]:
        return [one.findings for one in self.scans.values()]


@dataclass(frozen=True)
class Context:
    """What the ranks have or get besides the cell."""

    setups: Sequence[Setup] = ()
    setups_done: Set[int] = frozenset()
    owned_by_ranks: Set[str] = frozenset()
    latent: Set[str] = frozenset()
    """Names that code outside the cell may read."""


def wants_of(usage: Usage, values: Mapping[str, Any]) -> Iterator[Want]:
    yield from (Want(name, name in usage.required, assigned) for name, assigned in usage.reads.items())
    yield from (Want(name, False) for name in usage.annotations if scan.is_annotation(values.get(name)))


def select(
    shell: Any, body: Body, options: _core.Options, context: Context, taken: list[Any] | None = None
) -> Selection:
    values = UserNames(shell)
    for name in (name for name in options.push if name not in values):
        raise UsageError(f"push={name}: the notebook has no such name{_suggestion(name, values)}")
    made = {name: value for setup in context.setups for name, value in setup.still_made(shell.user_ns).items()}
    # A copy of a set-up's function would not be the one that it gave to a library.
    left_to_setups = {name for name, value in made.items() if callable(value) and not isinstance(value, type)}
    offered = values.without({*context.owned_by_ranks - set(options.push), *left_to_setups, options.item_name})

    def close_over(wants: list[Want]) -> dict[str, Scan]:
        try:
            wants = [want._replace(required=False) if want.name in made else want for want in wants]
            return scan.scan_with_needs(offered, wants, reassigned=body.usage.stored | made.keys(), measure=measure)
        except scan.TransferError as error:
            message = str(error).replace(ITEMS, options.each)
            raise UsageError(f"cannot send {message}. Create it inside the cell instead.") from None

    measure = scan.ScanCache(compare=bool(options.group))
    setups = [setup for setup in context.setups if setup.serial not in context.setups_done]
    of_setups = list(_wants_of_setups(setups, values))
    wants = [*(Want(name, True) for name in options.push), *wants_of(body.usage, values), *of_setups]
    wants += (Want(name, False) for name in context.latent)
    # A library calls a set-up's functions, and the cell need not name them.
    wants += (Want(name, False) for setup in context.setups for name in setup.body.usage.of_functions)
    labels = []
    if options.each:
        values.add(ITEMS, _items(options.each, values, shell.user_ns, [] if taken is None else taken))
        wants.append(Want(ITEMS, True))
        labels = [_label(options.item_name, item) for item in values[ITEMS]]
    scans = close_over(wants)
    if implied := list(_implied_names(body, options, offered, scans)):
        scans = close_over([*wants, *(Want(name, False) for name in implied)])
    return Selection(values, scans, labels, setups, set(close_over(of_setups)) if of_setups else set())


def _wants_of_setups(setups: list[Setup], values: Mapping[str, Any]) -> Iterator[Want]:
    made: set[str] = set()
    for setup in setups:
        yield from (want for want in wants_of(setup.body.usage, values) if want.name not in made)
        made |= setup.made.keys()


def _implied_names(
    body: Body, options: _core.Options, values: Mapping[str, Any], scans: dict[str, Scan]
) -> Iterator[str]:
    """Those that the cell reaches without naming them."""
    findings = [one.findings for one in scans.values()]
    if "__subclasses__" in body.usage.attributes or any("__subclasses__" in one.attributes for one in findings):
        yield from (name for name in values if isinstance(values[name], type) and values[name].__module__ == "__main__")
    # A result may be reached only through another value, as a model is trained through its optimizer.
    for name in {*options.pull, *options.gather} - scans.keys() - body.usage.stored:
        with contextlib.suppress(Exception):
            storages = scan.scan(values[name]).findings.storages
            if any(storages & one.storages for one in findings):
                yield name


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


def names_holding_addresses(values: Mapping[str, Any]) -> list[str]:
    """Such as `{id(parameter) for ...}`, which matches nothing in another process."""
    found = []
    for name, value in values.items():
        firsts = list(itertools.islice(value, 8)) if type(value) in (set, frozenset, dict, list) else []
        looks_so = firsts and all(type(one) is int and one > 1 << 32 and one % 16 == 0 for one in firsts)
        if looks_so and firsts[0] in map(id, gc.get_objects()):
            found.append(name)
    return found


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


def _items(name: str, values: Mapping[str, Any], namespace: dict[str, Any], items: list[Any]) -> list[Any]:
    """`name` may also be an expression."""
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


def _label(name: str, item: Any) -> str:
    short = reprlib.Repr()
    short.maxdict = short.maxother = short.maxstring = 60
    return f"{name}={' '.join(short.repr(item).split())}"[:120].encode(errors="replace").decode()
