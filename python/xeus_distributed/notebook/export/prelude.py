"""What stands for the notebook in an exported script: imports, definitions and values, in an order that runs."""

from __future__ import annotations

import ast
import builtins
import pickle
import sys
from types import ModuleType
from typing import Any

from IPython.core.error import UsageError

from ...common import notices
from ...transfer import scan, sources
from ...transfer.names import names_of_node
from ..runs.own_text import OwnText
from ..sending.outgoing import Selection
from ..text.body import Body
from . import drift
from .data_file import DataFile
from .literals import containers, is_literal, texts_in
from .origins import import_of, needs_own_import, statement_of
from .variables import ScriptVariables


class Prelude:
    """Recreates the names that an exported cell reads. `text` goes into the script, and `data` into its pickle."""

    def __init__(
        self,
        selection: Selection,
        body: Body,
        data_file: str,
        namespace: dict[str, Any],
        variables: ScriptVariables,
        own_text: OwnText,
    ) -> None:
        self._values, self._scans = selection.values, selection.scans
        self._flags = body.flags
        self._reader = "_data"
        while self._reader in self._values or self._reader in body.usage.stored:
            self._reader += "_"
        self.caveats: list[str] = []
        self._variables, self._own_text = variables, own_text
        self._with_foreign_text: list[str] = []
        self._pickler = DataFile(variables.secrets, own_text)
        self._imports: dict[str, None] = {}
        self._blocks: list[str] = []
        self._problems: list[str] = []
        self._done: set[str] = set()
        self._unfinished: set[str] = set()
        for name in self._values:
            if name in selection.read_by_setups:
                self._add(name)
        for setup in selection.setups:
            self._blocks.append(f"\n# The set-up {setup.name!r}.\n{setup.body.text.partition(chr(10))[2].strip()}\n")
            self._done.update(name for name, value in setup.still_made(namespace).items() if not is_literal(value))
        for name in self._values:
            if name in self._scans:
                self._add(name)
        if self._problems:
            raise UsageError("cannot export " + "; nor ".join(self._problems))
        if self._with_foreign_text:
            self.caveats.append(
                f"{data_file} holds texts that no cell spells out, in {notices.quoted(self._with_foreign_text)}; "
                "pass a secret with env=, or keep that file private"
            )
        self._add_submodules(body)
        self.data = self._pickler.stream.getvalue()
        if self.data:
            self._imports.update(dict.fromkeys(["import io", "import pathlib", "import pickle"]))
            self._blocks.insert(0, self._pickler.opening(self._reader, data_file))
        self.text = "\n".join(["\n".join(self._imports), "", *self._blocks]).strip().replace("\n\n\n\n\n", "\n\n\n")

    def _add(self, name: str) -> None:
        if name in self._done or name not in self._values:
            return
        self._done.add(name)
        value = self._values[name]
        self._unfinished.add(name)
        try:
            if (statement := import_of(name, value)) is not None:
                self._imports[statement] = None
            elif type(value) is str and value == self._variables.of_names.get(name, (None,))[0]:
                self._blocks.append(f"{name} = {self._variables.of_names[name][1]}")
            elif self._can_be_written(value) and not self._shares_a_container(name):
                self._blocks.append(f"{name} = {value!r}")
            elif (found := statement_of(name, value)) is not None:
                self._add_statement(name, *found)
            else:
                self._add_data(name, value)
        except drift.Drift as error:
            self._problems.append(f"`{name}`: {error}")
        self._unfinished.discard(name)

    def _can_be_written(self, value: Any) -> bool:
        return is_literal(value) and not self._holds_secret(value) and all(map(self._own_text.has, texts_in(value)))

    def _holds_secret(self, value: Any) -> bool:
        return any(repr(secret)[1:-1] in repr(value) for secret in self._variables.secrets)

    def _shares_a_container(self, name: str) -> bool:
        """Whether the value shares a container with another name. Written as two literals, it would be two objects."""
        own = set(containers(self._values[name]))
        return bool(own) and any(
            own.intersection(containers(self._values[other])) for other in self._scans if other != name
        )

    def _add_statement(self, name: str, node: ast.stmt, source: sources.Source) -> None:
        used = names_of_node(node, self._flags)
        for other in used.now:
            if other not in self._values and other not in vars(builtins) and not other.startswith("__"):
                raise drift.Drift(f"its definition reads `{other}`, which the notebook no longer has")
            self._add(other)
        for decorator in getattr(node, "decorator_list", ()):
            for helper in set(names_of_node(decorator).now) & self._values.keys():
                needs = scan.scan(self._values[helper]).findings.needs.keys()
                if self._unfinished & needs:
                    raise drift.Drift(f"its decorator `{helper}` uses a value that holds it")
                self.caveats += [
                    f"the decorator `{helper}` runs again in the script, on `{other}` as it is now"
                    for other in needs
                    if isinstance(self._values.get(other), list | dict | set)
                ]
        start = sources.first_line(node) if isinstance(node, sources.Definition) else node.lineno
        text = "\n".join(source.text.split("\n")[start - 1 : node.end_lineno])
        self._blocks.append(f"\n\n{text}\n\n" if isinstance(node, sources.Definition) else ast.unparse(node))
        self._unfinished.discard(name)
        for attribute, item in drift.corrections(self._values[name], node, self._values):
            if self._can_be_written(item):
                self._blocks.append(f"{name}.{attribute} = {item!r}")
            else:
                self._add_data(f"{name}.{attribute}", item)
        for other in used.later:
            if other in self._scans:
                self._add(other)

    def _add_data(self, name: str, value: Any) -> None:
        try:
            # Ordinary pickle names classes and functions, so the script must have defined them by then.
            for other in (self._scans.get(name) or scan.scan(value)).findings.aliases:
                self._add(other)
                if other in self._unfinished:
                    why = (
                        "no `def` or `class` at the top of a cell made it"
                        if other == name
                        else f"it holds `{other}`, which cannot be defined before it"
                    )
                    raise pickle.PicklingError(why)
            self._pickler.dump(value)
        except Exception as error:
            self._problems.append(f"`{name}`, which is neither a top-level definition nor picklable ({error})")
            return
        is_kept_out_of_script = is_literal(value) and not self._holds_secret(value) and not self._can_be_written(value)
        if is_kept_out_of_script or self._pickler.has_foreign_text:
            self._with_foreign_text.append(name)
        self._blocks.append(f"{name} = {self._reader}.load()")

    def _add_submodules(self, body: Body) -> None:
        """Adds the imports of submodules that code reaches as attributes, since `import xml.dom` binds only `xml`."""
        packages = [found for name, found in self._scans.items() if isinstance(self._values[name], ModuleType)]
        attributes = body.usage.attributes.union(*(found.findings.attributes for found in self._scans.values()))
        own = {module for found in packages for module in found.findings.modules}
        for module in scan.imports_of(packages, attributes):
            top = module.partition(".")[0]
            if (
                module not in own
                and self._values.get(top, sys.modules[top]) is sys.modules[top]
                and needs_own_import(module)
            ):
                self._imports[f"import {module}"] = None
