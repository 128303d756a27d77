"""Checks `pull=` and `gather=` before the launch, so that a typo does not cost the run."""

from __future__ import annotations

from collections.abc import Set

from IPython.core.error import UsageError

from ... import _core
from ...common import notices
from ...common.cell_format import PREDEFINED
from ..sending.outgoing import Selection
from ..text.body import Body


def check(options: _core.Options, body: Body, selection: Selection, in_ranks: Set[str]) -> None:
    """`in_ranks` are the names that a group's ranks have, or that their code assigns."""
    usages = [body.usage, *(setup.body.usage for setup in selection.setups)]
    possible = {*PREDEFINED, options.item_name, *selection.scans, *in_ranks, "__file__", "__name__"}
    possible.update(*(usage.stored | usage.stored_by_functions for usage in usages))
    possible.update(*(found.findings.stores for found in selection.scans.values()))
    cannot_be_known = any(usage.stores_unseen for usage in usages) or any(
        found.findings.needs.keys() & {"exec", "globals"} for found in selection.scans.values()
    )
    for option, names in (("pull", options.pull), ("gather", options.gather)):
        for name in names:
            if name in possible:
                continue
            nearest = _core.nearest(
                name, [other for other in possible if other.isidentifier() and not other.startswith("__")]
            )
            problem = f"{option}={name}: the cell neither assigns nor uses that name; did you mean {nearest}?"
            if name.lower() in ("off", "false", "no", "none"):
                problem += f" {option}=none turns the option off."
            if cannot_be_known:
                notices.say(f"{problem} It runs, since it can assign names that its text does not show")
            elif name in selection.values:
                raise UsageError(f"{problem} To bring the notebook's own back, add push={name}")
            else:
                raise UsageError(problem)
