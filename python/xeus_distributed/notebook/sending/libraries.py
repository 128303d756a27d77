"""What makes a rank's libraries like the notebook's: their state, edits and imports that add to them, and set-ups."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Set

from ... import _core
from ...common import cell_format
from ...transfer import scan
from ..notebook import Notebook
from ..text.body import Body
from . import library_state
from .module_changes import ModuleChanges, refuse
from .outgoing import Selection

_CALLS_OF_MAGICS = {"run_line_magic", "run_cell_magic", "system", "getoutput"}


class Libraries:
    """Gathers what one cell's ranks need of the notebook's libraries, for that part of the cell's description."""

    def __init__(self, notebook: Notebook, options: _core.Options, body: Body) -> None:
        self._notebook, self._options, self._body = notebook, options, body
        self.state: dict[str, library_state.PackedState] = {}
        self._changes: ModuleChanges | None = None

    def read_state(self, sent: Mapping[str, object]) -> set[str]:
        """Reads the libraries' state, and returns the globals that code in that state reads, as a formatter may."""
        if self._options.state:
            self.state = self._notebook.library_state.changes(sent, self._options.env)
        return {name for packed in self.state.values() for name in (*packed.findings.needs, *packed.findings.aliases)}

    def module_changes(self, in_ranks: Set[str] = frozenset(), used: Set[str] = frozenset()) -> ModuleChanges | None:
        """The cell's changes to modules, or None if it reads no name and imports nothing, and so reaches no module.

        A group's ranks have the names `in_ranks`, and the cell reaches the `used` modules through their own imports.
        """
        options, bodies = self._options, [self._body, *(setup.body for setup in self._notebook.setups.by_name.values())]
        if options.state and (self._body.usage.reads or self._body.all_imports or options.each or options.push):
            of_runtime = {cell_format.package_for(options.init)} if options.init else set()
            self._changes = ModuleChanges(self._notebook.tracker, bodies, {*of_runtime, *used}, in_ranks)
        return self._changes

    def for_description(self, selection: Selection) -> cell_format.Libraries:
        notebook, body, findings = self._notebook, self._body, selection.findings
        namespace = notebook.shell.user_ns
        imports = scan.imports_of(selection.scans.values(), body.usage.attributes)
        imports = list(dict.fromkeys(imports + ([] if self._changes is None else self._changes.first_imports())))
        all_setups = notebook.setups.by_name.values()
        made = {name: ("__main__", name) for setup in all_setups for name in setup.still_made(namespace)}
        for name, packed in self.state.items():
            if packed.problem and self._changes is not None and self._changes.uses(packed.module, selection.scans):
                refuse(name, packed.problem)
        return {
            "imports": imports,
            "may_import": bool(body.imports or body.usage.reads or selection.scans or selection.setups),
            # In one script these imports would have finished before the state was set.
            "leading_imports": [name for name in body.leading_imports if name in sys.modules],
            "overridden_variables": notebook.tracker.imports.overridden_variables(),
            "import_conditions": [] if self._changes is None else notebook.tracker.imports.conditions(),
            "digest_of_edits": "" if self._changes is None else notebook.tracker.digest_of_edits(),
            "state": library_state.for_description(self.state),
            "module_changes": None if self._changes is None else self._changes.for_description(),
            "setups": [setup.for_description(namespace, selection.read_by_setups) for setup in selection.setups],
            "shared_with": {
                **made,
                **notebook.tracker.places_of({name: selection.values[name] for name in selection.scans}),
            },
            "needs_shell": any(cell.ipython_line for cell in (body, *(setup.body for setup in selection.setups)))
            or any("get_ipython" in found.needs and found.attributes & _CALLS_OF_MAGICS for found in findings),
        }
