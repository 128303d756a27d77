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
    usages = [body.usage, *(one.body.usage for one in selection.setups)]
    possible = {*PREDEFINED, options.item_name, *selection.scans, *in_ranks, "__file__", "__name__"}
    possible.update(*(usage.stored | usage.stored_by_functions for usage in usages))
    possible.update(*(one.findings.stores for one in selection.scans.values()))
    cannot_be_known = any(usage.stores_unseen for usage in usages) or any(
        one.findings.needs.keys() & {"exec", "globals"} for one in selection.scans.values()
    )
    for option, names in (("pull", options.pull), ("gather", options.gather)):
        for name in (name for name in names if name not in possible):
            nearest = _core.nearest(name, [one for one in possible if one.isidentifier() and not one.startswith("__")])
            problem = f"{option}={name}: the cell neither assigns nor uses that name; did you mean {nearest}?"
            problem += f" {option}=none turns the option off." if name.lower() in ("off", "false", "no", "none") else ""
            if cannot_be_known:
                notices.say(f"{problem} It runs, since it can assign names that its text does not show")
            elif name in selection.values:
                raise UsageError(f"{problem} To bring the notebook's own back, add push={name}")
            else:
                raise UsageError(problem)
