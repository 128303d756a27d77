"""What makes a rank's libraries like the notebook's: their state, imports that add to them, and set-ups."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from .. import _core, cell_format
from ..transfer import frameworks, scan
from . import library_state, patches
from .body import Body
from .notebook import Notebook
from .outgoing import Selection

_CALLS_OF_MAGICS = {"run_line_magic", "run_cell_magic", "system", "getoutput"}


class Libraries:
    def __init__(self, notebook: Notebook, options: _core.Options, body: Body) -> None:
        self._notebook, self._options, self._body = notebook, options, body
        self.state: dict[str, library_state.Packed] = {}

    def read_state(self, sent: Mapping[str, object]) -> set[str]:
        """Returns the globals that its code reads, as a formatter's may."""
        if self._options.state:
            self.state = self._notebook.library_state.changes(sent, self._options.env)
        return {name for one in self.state.values() for name in (*one.findings.needs, *one.findings.aliases)}

    def for_description(self, selection: Selection) -> cell_format.Libraries:
        notebook, body, findings = self._notebook, self._body, selection.findings
        past, namespace = notebook.past_cells, notebook.shell.user_ns
        past.catch_up()
        imports = scan.imports_of(selection.scans.values(), body.usage.attributes)
        packages = {name.partition(".")[0] for name in (*imports, *body.imports)} - {"builtins"}
        if packages:
            imports = list(dict.fromkeys(imports + past.imports_that_add(packages, findings, body.usage.attributes)))
        all_setups = notebook.setups.by_name.values()
        repeated = {change.text for one in all_setups for change in patches.changes_in(one.body.tree)}
        made = {name: ("__main__", name) for one in all_setups for name in one.still_made(namespace)}
        frameworks.check_sent(packages, findings, body.usage.attributes)
        return {
            "imports": imports,
            "may_import": bool(body.imports or body.usage.reads or selection.scans or selection.setups),
            # In one script these imports would have finished before the state was set.
            "leading_imports": [name for name in body.leading_imports if name in sys.modules],
            "state": library_state.for_description(self.state),
            "left_behind": past.left_behind(body, packages, selection.scans.keys(), repeated)
            if self._options.state
            else [],
            "setups": [one.for_description(namespace, selection.read_by_setups) for one in selection.setups],
            "shared_with": {**made, **past.data_of_modules(selection.scans)},
            "needs_shell": any(one.ipython_line for one in (body, *(setup.body for setup in selection.setups)))
            or any("get_ipython" in one.needs and one.attributes & _CALLS_OF_MAGICS for one in findings),
        }
