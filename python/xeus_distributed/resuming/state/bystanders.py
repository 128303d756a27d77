"""Watches what no name of a loop leads to. A turn may still change it: through a patch, a hook, or another name."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Set, Sized
from types import FunctionType
from typing import Any

from ...common.installed import users_files
from ...transfer.sent_generators import is_generator
from . import bulk, slots
from .kinds import CONTAINERS, Kind
from .observation import Comparison, Observation
from .walk import Root, Walk, users_names_in

_FOR_A_VARIABLE, _FOR_ALL = 1000, 20_000
"""How much is read, since a notebook's other data may be of any size. An object, an item and 4 KiB each count one."""


class _Budget:
    """Depends on nothing but the objects, so that the runs of one work watch the same ones."""

    def __init__(self) -> None:
        self.spent = self._limit = 0

    def next_variable(self) -> None:
        self._limit = min(self.spent + _FOR_A_VARIABLE, _FOR_ALL)

    def admits(self, value: Any, kind: Kind) -> bool:
        if (cost := _cost_of(value, kind)) is None or self.spent + cost > self._limit:
            return False
        self.spent += cost
        return True


def _cost_of(value: Any, kind: Kind) -> int | None:
    """None for machinery, and for compiled objects whose size shows only as they are read."""
    if kind in (Kind.HOLDER, Kind.FROZEN):
        bases: Iterator[type[Sized]] = (base for base in (*CONTAINERS, tuple) if issubclass(type(value), base))
        return 1 + sum(base.__len__(value) for base in bases)
    if bulk.is_storage(value) or (bulk.is_array(value) and not value.dtype.hasobject):
        return 1 + bulk.size_of(value) // 4096
    return 1 if is_generator(value) else None


def _other_variables(walk: Walk, budget: _Budget) -> Iterator[Root]:
    for home in ["__main__", *sorted(users_files())]:
        variables = walk.scope.variables(home) if home == walk.scope.module else vars(sys.modules[home])
        for name in users_names_in(variables):
            # A cloned repository has thousands of functions and classes.
            is_code = home != "__main__" and issubclass(type(variables[name]), FunctionType | type)
            if not is_code and (home, name) not in walk.assigned and (home, name) not in walk.variables:
                budget.next_variable()
                yield variables[name], (home, ("item", name))


def observe(walk: Walk) -> Observation:
    """Adds the variables of the notebook and of the user's modules to the walk, each as far as that is cheap."""
    budget = _Budget()
    walk.take_in(_other_variables(walk, budget), budget.admits)
    return Observation(walk)


def observe_imports(walk: Walk, before: Observation, modules: Set[str]) -> None:
    """Adds modules that a turn has just imported. A later run imports them before it applies a point."""
    later, is_known = observe(walk), Comparison(before, walk).is_same_object
    for address, seen in later.seen.items():
        if slots.namespace_of(seen.path) in modules and not is_known(walk.found[address]):
            # Without a digest, an array counts as changed. The later import may draw other numbers for it.
            before.seen[address] = seen._replace(digest=None) if seen.kind is Kind.BULK else seen
            before.bystanders.update(later.bystanders & {address})
    variables = {key: mark for key, mark in later.variables.items() if key[0] in modules}
    before.variables.update(variables)
    before.bystanders.update(later.bystanders & variables.keys())


def catch_up(walk: Walk, before: Observation) -> None:
    """Adds all that is left of the observed objects, including those that a turn has changed and then let go of."""
    homes = {home: walk.scope.variables(home) for home, _ in before.variables}
    roots: list[Root] = [
        (homes[home][name], (home, ("item", name)))
        for home, name in before.variables
        if (home, name) not in walk.variables and name in homes[home]
    ]
    for address, seen in before.seen.items():
        if address not in walk.found and seen.reference is not None and (value := seen.reference()) is not None:
            roots.append((value, (seen.path, slots.DROPPED)))
    walk.take_in(roots, lambda value, _: id(value) in before.seen)
